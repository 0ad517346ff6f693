use std::str::FromStr;
use std::{fmt, io};

#[cfg(target_arch = "aarch64")]
use super::simd::Neon;
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512};
use super::simd::{Portable, Simd};
use super::{Cpu, Parts};
use crate::Device;

/// An instruction path that this processor has. Paths round differently, so each gives its own bits.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    name: &'static str,
    open: fn(Parts) -> io::Result<Box<dyn Device>>,
}

/// Something to do on each path. A closure cannot be generic.
pub(super) trait Visitor {
    fn visit<S: Simd>(&mut self, simd: S);
}

/// Slowest first.
pub(super) fn visit_paths(visitor: &mut impl Visitor) {
    fn visit<S: Simd>(visitor: &mut impl Visitor) {
        S::detect().into_iter().for_each(|simd| visitor.visit(simd));
    }
    visit::<Portable>(visitor);
    #[cfg(target_arch = "aarch64")]
    {
        visit::<Neon<false>>(visitor);
        visit::<Neon<true>>(visitor);
    }
    #[cfg(target_arch = "x86_64")]
    {
        visit::<Avx2>(visitor);
        visit::<Avx512<false>>(visitor);
        visit::<Avx512<true>>(visitor);
    }
}

impl Visitor for Vec<Kernels> {
    fn visit<S: Simd>(&mut self, _: S) {
        self.push(Kernels {
            name: S::NAME,
            open: |parts| Ok(Box::new(Cpu::new(S::detect().expect("it was there before"), parts)?)),
        });
    }
}

impl Kernels {
    /// Slowest first.
    pub fn available() -> Vec<Self> {
        let mut available = Vec::new();
        visit_paths(&mut available);
        available
    }

    pub fn open(self, parts: Parts) -> io::Result<Box<dyn Device>> {
        (self.open)(parts)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// Takes a path's name, or `auto` for the fastest.
impl FromStr for Kernels {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        let available = Self::available();
        available.iter().copied().rfind(|kernels| name == "auto" || name == kernels.name).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(Self::to_string).collect();
            io::Error::other(format!("this processor has no `{name}` kernels; choose auto, {}", names.join(", ")))
        })
    }
}
