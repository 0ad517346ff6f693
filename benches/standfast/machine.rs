//! What this machine can do at best: the limits that decoding and prompts are held against.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use standfast_device::Format;
use standfast_loadtest::median;

const ROUNDS: usize = 3;
const LINE_BYTES: usize = 64;

/// Bytes a second, when each thread touches every cache line of its part of `memory`.
pub fn bandwidth(memory: &[u8], threads: usize) -> f64 {
    let part_bytes = memory.len() / threads;
    // Processors differ in how many streams keep most reads in flight.
    let rates = [1, 2, 4, 8].map(|streams| {
        rate(threads, |thread| {
            let (part, stream_bytes) = (&memory[thread * part_bytes..][..part_bytes], part_bytes / streams);
            let mut sum = 0;
            for offset in (0..stream_bytes).step_by(LINE_BYTES) {
                (0..streams).for_each(|stream| sum ^= part[stream * stream_bytes + offset]);
            }
            black_box(sum);
            part_bytes
        })
    });
    rates.into_iter().fold(0.0, f64::max)
}

/// Multiply-adds a second, of the instructions that these `kernels` use for `format`, with all operands in registers.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub fn arithmetic(kernels: &str, format: Format, threads: usize) -> Option<f64> {
    use std::arch::asm;

    use standfast_device::Levels;
    const TURNS: usize = 5_000_000;
    /// Each turn runs the instructions once for each of twelve registers, which they call `\r`.
    macro_rules! time {
        ($each:expr, $($instruction:literal),*) => {
            rate(threads, |_| {
                // SAFETY: the server on this machine runs these kernels, so the processor has the instructions. They
                // touch no memory, and only registers that the C calling convention lets anyone overwrite.
                unsafe {
                    asm!(
                        "vzeroall", "2:", ".irp r,0,1,2,3,4,5,6,7,8,9,10,11", $($instruction,)* ".endr", "dec rax",
                        "jnz 2b", "vzeroupper", inout("rax") TURNS => _, clobber_abi("C"), options(nomem, nostack),
                    );
                }
                TURNS * 12 * $each
            })
        };
    }
    let has_integers = format.encoding().is_some_and(|encoding| encoding.levels != Levels::E4m3);
    Some(match (kernels, format) {
        ("avx512" | "avx512-vnni", _) if has_integers => {
            time!(64, r"vpdpbusd zmm\r, zmm14, zmm15")
        }
        ("avx512", Format::Bf16) => time!(32, r"vdpbf16ps zmm\r, zmm14, zmm15"),
        ("avx512" | "avx512-vnni", _) => time!(16, r"vfmadd231ps zmm\r, zmm14, zmm15"),
        ("avx2", _) if has_integers => {
            time!(32, "vpmaddubsw ymm13, ymm14, ymm15", r"vpaddw ymm\r, ymm\r, ymm13")
        }
        ("avx2", _) => time!(8, r"vfmadd231ps ymm\r, ymm14, ymm15"),
        _ => return None,
    })
}

#[cfg(not(target_arch = "x86_64"))]
pub fn arithmetic(_kernels: &str, _format: Format, _threads: usize) -> Option<f64> {
    None
}

/// `work` says how much it has done.
fn rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let round = |_| {
        let (start, work) = (Instant::now(), &work);
        let done: usize = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            workers.into_iter().map(|worker| worker.join().expect("the work does not panic")).sum()
        });
        done as f64 / start.elapsed().as_secs_f64()
    };
    median(&[(); ROUNDS].map(round))
}
