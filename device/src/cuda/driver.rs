//! Every call into the CUDA driver, as a safe function.
//!
//! A process opens its device once and keeps it to the end, so nothing has to be freed. Device addresses are plain
//! numbers, because a wrong one faults the GPU and cannot touch this process's own memory.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{io, ptr, thread};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute, CUmemAllocationHandleType, CUresult};

use super::isolation::Poison;
use crate::error::{CUDA_VERSION_MIN, CudaError, Severity};

pub type Result<T> = std::result::Result<T, CudaError>;
pub type Address = u64;

/// An MPS server can take this long to start.
const RETRIES: u32 = 200;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

const FILE_DESCRIPTOR: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        match sys::$name($($argument),*) {
            CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(CudaError::Call { call: stringify!($name), code }),
        }
    };
}

/// For a call that gives its result through its first argument.
macro_rules! get {
    ($name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = MaybeUninit::uninit();
        call!($name(result.as_mut_ptr() $(, $argument)*)).map(|()| result.assume_init())
    }};
}

// Declared here, so that it has the macros.
pub mod peers;

/// Proves that a driver with all the functions below is loaded and initialized.
#[derive(Clone, Copy)]
pub struct Driver {
    pub version: i32,
}

impl Driver {
    pub fn load() -> Result<Self> {
        // SAFETY: this runs the driver library's initializers, which any CUDA program does. The two calls exist in
        // every version of it, and get only a place for their result.
        unsafe {
            if !sys::is_culib_present() {
                return Err(CudaError::NoDriver);
            }
            let version = get!(cuDriverGetVersion(_))?;
            if version < CUDA_VERSION_MIN {
                return Err(CudaError::OldDriver(version));
            }
            patiently(|| call!(cuInit(0))).map(|()| Self { version })
        }
    }

    pub fn gpus(self) -> Result<Vec<Gpu>> {
        // SAFETY: both calls get only a place for their result.
        unsafe { (0..get!(cuDeviceGetCount(_))?).map(|ordinal| get!(cuDeviceGet(_, ordinal)).map(Gpu)).collect() }
    }
}

fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..RETRIES {
        match attempt() {
            Err(error) if error.severity() == Severity::Retry => thread::sleep(RETRY_PAUSE),
            outcome => return outcome,
        }
    }
    attempt()
}

#[derive(Clone, Copy)]
pub struct Gpu(sys::CUdevice);

impl Gpu {
    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver is told the buffer's length.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.0)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    pub fn uuid(self) -> Result<[u8; 16]> {
        // SAFETY: it gets only a place for its result.
        unsafe { get!(cuDeviceGetUuid_v2(_, self.0)) }.map(|uuid| bytemuck::cast(uuid.bytes))
    }

    pub fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: it gets only a place for its result.
        unsafe { get!(cuDeviceGetAttribute(_, attribute, self.0)) }
    }

    /// Makes the GPU's context current on this thread, which the result cannot leave.
    pub fn open(self) -> Result<Context> {
        let context = self.join()?;
        // SAFETY: it gets only a place for its result.
        let stream = unsafe { get!(cuStreamCreate(_, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Context { stream, ..context })
    }

    /// The same, for a thread that only maps memory, and so needs no stream of its own.
    pub fn join(self) -> Result<Context> {
        // SAFETY: the calls get a place for their result, and the context that the first one gave.
        unsafe { call!(cuCtxSetCurrent(patiently(|| get!(cuDevicePrimaryCtxRetain(_, self.0)))?)) }?;
        Ok(Context { gpu: self, stream: ptr::null_mut(), poison: None })
    }

    fn location(self) -> sys::CUmemLocation {
        sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.0 }
    }

    fn shareable(self) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FILE_DESCRIPTOR,
            location: self.location(),
            // SAFETY: the other fields are a pointer and integers, and must be zero.
            ..unsafe { std::mem::zeroed() }
        }
    }
}

/// A context and its one stream. Work is only queued, until [`Context::wait`] or a download.
pub struct Context {
    pub gpu: Gpu,
    stream: sys::CUstream,
    poison: Option<Poison>,
}

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    ReadWrite,
}

pub struct Module(sys::CUmodule);

#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
}

pub struct Graph(sys::CUgraphExec);

impl Context {
    /// Asks the driver to contain this process's wild accesses. From the first one on, every wait fails.
    pub fn isolate(&mut self, witness: Option<&'static AtomicU32>) -> io::Result<()> {
        Poison::opt_in(witness).map(|poison| self.poison = Some(poison))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let mut total = 0;
        // SAFETY: it gets only places for its results.
        let free = unsafe { get!(cuMemGetInfo_v2(_, &raw mut total)) }?;
        Ok((free, total))
    }

    /// Memory of at least `bytes`, which lives as long as its handle or a mapping does, and its real size.
    pub fn create_shared(&self, bytes: usize) -> Result<(OwnedFd, usize)> {
        let (properties, mut descriptor) = (self.gpu.shareable(), -1);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the pointers are to live values. For this handle type the export writes one `int`, a new
        // descriptor that nothing else owns.
        let (handle, size) = unsafe {
            let size = bytes.next_multiple_of(get!(cuMemGetAllocationGranularity(_, &properties, minimum))?);
            let memory = get!(cuMemCreate(_, size, &properties, 0))?;
            call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory, FILE_DESCRIPTOR, 0))?;
            call!(cuMemRelease(memory))?;
            (OwnedFd::from_raw_fd(descriptor), size)
        };
        Ok((handle, size))
    }

    /// `size` is what [`Self::create_shared`] gave.
    pub fn map_shared(&self, handle: BorrowedFd<'_>, size: usize, access: Access) -> Result<Address> {
        let address = self.reserve(size)?;
        self.map_shared_at(address, handle, size, access).map(|()| address)
    }

    pub fn reserve(&self, size: usize) -> Result<Address> {
        // SAFETY: it gets only a place for its result.
        unsafe { get!(cuMemAddressReserve(_, size, 0, 0, 0)) }
    }

    pub fn map_shared_at(&self, address: Address, handle: BorrowedFd<'_>, size: usize, access: Access) -> Result<()> {
        // The descriptor itself goes in place of the pointer.
        let handle = ptr::without_provenance_mut(handle.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and the other pointers are to live values. The mapping keeps the memory
        // alive once its handle is released.
        unsafe {
            let memory = get!(cuMemImportFromShareableHandle(_, handle, FILE_DESCRIPTOR))?;
            call!(cuMemMap(address, size, 0, memory, 0))?;
            call!(cuMemRelease(memory))?;
        }
        self.set_access(address, size, access)
    }

    /// For the whole of what [`Self::map_shared`] mapped.
    pub fn set_access(&self, address: Address, size: usize, access: Access) -> Result<()> {
        let flags = match access {
            Access::Read => sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::ReadWrite => sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access = sys::CUmemAccessDesc { location: self.gpu.location(), flags };
        // SAFETY: it reads the one description.
        unsafe { call!(cuMemSetAccess(address, size, &access, 1)) }
    }

    /// The addresses stay reserved.
    pub fn unmap_shared(&self, address: Address, size: usize) -> Result<()> {
        // SAFETY: it touches only device memory.
        unsafe { call!(cuMemUnmap(address, size)) }
    }

    /// Host memory that copies reach at this address. No reference to it is ever made.
    pub fn allocate_on_host(&self, bytes: usize) -> Result<Address> {
        // SAFETY: it gets only a place for its result.
        unsafe { get!(cuMemHostAlloc(_, bytes, 0)) }.map(|memory| memory.addr() as Address)
    }

    /// For what [`Self::allocate_zeroed`] gave.
    pub fn free(&self, address: Address) -> Result<()> {
        // SAFETY: it touches only device memory.
        unsafe { call!(cuMemFree_v2(address)) }
    }

    pub fn allocate_zeroed(&self, bytes: usize) -> Result<Address> {
        // SAFETY: the first call gets a place for its result, and the second touches only device memory.
        unsafe {
            let address = get!(cuMemAlloc_v2(_, bytes))?;
            call!(cuMemsetD8Async(address, 0, bytes, self.stream)).map(|()| address)
        }
    }

    /// `values` may change again once [`Self::wait`] has returned.
    pub fn upload<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        // SAFETY: it reads exactly the slice. The driver stages pageable memory before it returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, values.as_ptr().cast(), size_of_val(values), self.stream)) }
    }

    /// Waits for all queued work too.
    pub fn download<T: Pod>(&self, from: Address, values: &mut [T]) -> Result<()> {
        if !values.is_empty() {
            // SAFETY: it writes exactly the slice, which takes any bits and stays borrowed until the wait is over.
            unsafe { call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from, size_of_val(values), self.stream)) }?;
        }
        self.wait()
    }

    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches only device memory.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream)) }
    }

    /// Like [`Self::copy`], but either side may be what [`Self::allocate_on_host`] gave.
    ///
    /// # Safety
    /// The driver takes an address that it does not know for one in this process, so it must know both.
    pub unsafe fn copy_anywhere(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's word, it touches only memory that no reference leads to.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, self.stream)) }
    }

    /// Whether any queued work has yet to end.
    pub fn is_busy(&self) -> Result<bool> {
        // SAFETY: the stream is this context's.
        match unsafe { call!(cuStreamQuery(self.stream)) } {
            Err(CudaError::Call { code: CUresult::CUDA_ERROR_NOT_READY, .. }) => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }

    /// Every result passes through here, so none that was computed from zeros is used.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is this context's.
        unsafe { call!(cuStreamSynchronize(self.stream)) }?;
        if self.poison.is_some_and(Poison::is_raised) { Err(CudaError::Contained) } else { Ok(()) }
    }

    /// `code` is a whole cubin, or PTX that ends in a NUL.
    pub fn load(&self, code: &'static [u8]) -> Result<Module> {
        assert!(code.starts_with(b"\x7fELF") && code.as_ptr().addr().is_multiple_of(8) || code.ends_with(&[0]));
        // SAFETY: the driver finds the end of either form by itself, inside the slice.
        unsafe { get!(cuModuleLoadData(_, code.as_ptr().cast())) }.map(Module)
    }

    pub fn function(&self, module: &Module, name: &CStr) -> Result<Function> {
        // SAFETY: the module is loaded, and the name ends in a NUL.
        unsafe { get!(cuModuleGetFunction(_, module.0, name.as_ptr())) }.map(Function)
    }

    /// Without this a launch gets at most 48 KiB.
    pub fn allow_shared_memory(&self, kernel: Function, bytes: u32) -> Result<()> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the kernel is loaded.
        unsafe { call!(cuFuncSetAttribute(kernel.0, attribute, bytes as i32)) }
    }

    /// If it `overlaps`, the kernel may start before the one before it has ended.
    ///
    /// # Safety
    /// The kernel's one parameter must be no larger than `T`.
    pub unsafe fn launch<T: Pod>(&self, kernel: Function, grid: Grid, overlaps: bool, mut argument: T) -> Result<()> {
        // SAFETY: it is made of integers and pointers.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0],
            gridDimY: grid.blocks[1],
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: self.stream,
            attrs: &raw mut overlap,
            numAttrs: overlaps.into(),
        };
        let mut parameters = [(&raw mut argument).cast::<c_void>()];
        // SAFETY: the driver copies what it is given before it returns, and the caller vouches for the parameter's size.
        unsafe { call!(cuLaunchKernelEx(&config, kernel.0, parameters.as_mut_ptr(), ptr::null_mut())) }
    }

    /// Records the work that `enqueue` queues, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the capture begins and ends on this thread, the calls get places for their results, and the graph
        // is not used after it is destroyed.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            enqueue().and(call!(cuStreamEndCapture(self.stream, &raw mut graph)))?;
            let executable = get!(cuGraphInstantiateWithFlags(_, graph, 0))?;
            call!(cuGraphDestroy(graph)).map(|()| Graph(executable))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph and the stream are this context's.
        unsafe { call!(cuGraphLaunch(graph.0, self.stream)) }
    }
}
