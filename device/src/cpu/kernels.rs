use std::str::FromStr;
use std::{fmt, io};

use super::simd::Portable;
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512};
use super::{Cpu, Parts};
use crate::Device;

/// An instruction path that this processor has. Paths round differently, so each gives its own bits.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Path);

#[derive(Clone, Copy, Debug)]
enum Path {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Kernels {
    /// Slowest first.
    pub fn available() -> Vec<Self> {
        let paths = [
            Some(Path::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Path::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Path::Avx512),
        ];
        paths.into_iter().flatten().map(Self).collect()
    }

    pub fn open(self, parts: Parts) -> io::Result<Box<dyn Device>> {
        Ok(match self.0 {
            Path::Portable => Box::new(Cpu::new(Portable::<false>, parts)?),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(simd) => Box::new(Cpu::new(simd, parts)?),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(simd) => Box::new(Cpu::new(simd, parts)?),
        })
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            Path::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(_) => "avx512",
        })
    }
}

/// Takes a path's name, or `auto` for the fastest.
impl FromStr for Kernels {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        let available = Self::available();
        available.iter().copied().rfind(|kernels| name == "auto" || name == kernels.to_string()).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(Self::to_string).collect();
            io::Error::other(format!("this processor has no `{name}` kernels; choose auto, {}", names.join(", ")))
        })
    }
}
