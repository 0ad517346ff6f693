//! Writes a model's packed weights into the memory that its executors will map.

use std::io;
use std::os::fd::OwnedFd;

use standfast_ipc::UnsealedBytes;

use crate::cuda::{self, Allocator, Upload};
use crate::{ALIGNMENT_BYTES, Matrix, QuantRow, Target, cpu};

/// The weights are copied in pieces that fit in a processor's cache.
const PIECE_BYTES: usize = 1 << 20;

/// Packed weights while they are being filled.
pub enum WeightsWriter {
    Cpu(UnsealedBytes),
    Cuda(Upload),
    /// Laid out for a GPU, in host memory.
    Parked(UnsealedBytes),
}

impl WeightsWriter {
    /// On the GPU, if one is given.
    pub fn create(target: Target, gpu: Option<Allocator>, bytes: usize) -> io::Result<Self> {
        match gpu {
            None if target == Target::Cuda => UnsealedBytes::create("weights", bytes).map(Self::Parked),
            None => UnsealedBytes::create("weights", bytes).map(Self::Cpu),
            Some(gpu) => gpu.upload(bytes).map(Self::Cuda).map_err(io::Error::other),
        }
    }

    /// With zeros up to the next aligned offset. So the parts of a stacked vector are written in order.
    pub fn write_vector(&mut self, offset: usize, values: &[f32]) -> io::Result<()> {
        let mut bytes: Vec<u8> = bytemuck::cast_slice(values).to_vec();
        bytes.resize((offset + bytes.len()).next_multiple_of(ALIGNMENT_BYTES) - offset, 0);
        self.write(offset, &bytes)
    }

    /// `read` fetches one output's weights, in the matrix's 16-bit format. A gated matrix's up rows are numbered after
    /// all of its gate rows.
    pub fn write_matrix<E: From<io::Error> + Send>(
        &mut self,
        matrix: &Matrix,
        read: impl Fn(usize, &mut [u16]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if let Self::Cpu(unsealed) = self {
            return cpu::layout::pack(matrix, unsealed.bytes_mut(), read);
        }
        let packed = cuda::layout::pack(matrix, read)?;
        Ok(self.write(matrix.offset, bytemuck::cast_slice(&packed))?)
    }

    /// As [`Self::write_matrix`], for a quantized one. `read` may be given a row that it has filled before.
    pub fn write_quantized<E: From<io::Error> + Send>(
        &mut self,
        matrix: &Matrix,
        read: impl Fn(usize, &mut QuantRow) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if let Self::Cpu(unsealed) = self {
            return cpu::layout::pack_quantized(matrix, unsealed.bytes_mut(), read);
        }
        let packed = cuda::layout::pack_quantized(matrix, read)?;
        Ok(self.write(matrix.offset, bytemuck::cast_slice(&packed))?)
    }

    /// Has `fill` give the first `bytes`, in order.
    pub fn write_pieces(&mut self, bytes: usize, mut fill: impl FnMut(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
        if let Self::Cpu(unsealed) | Self::Parked(unsealed) = self {
            return unsealed.bytes_mut()[..bytes].chunks_mut(PIECE_BYTES).try_for_each(fill);
        }
        let mut piece = vec![0; PIECE_BYTES];
        (0..bytes).step_by(PIECE_BYTES).try_for_each(|offset| {
            let piece = &mut piece[..PIECE_BYTES.min(bytes - offset)];
            fill(piece).and_then(|()| self.write(offset, piece))
        })
    }

    /// Shows `take` the first `bytes`, in order.
    pub fn read_pieces(&mut self, bytes: usize, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let upload = match self {
            Self::Cpu(unsealed) | Self::Parked(unsealed) => {
                return unsealed.bytes_mut()[..bytes].chunks(PIECE_BYTES).try_for_each(take);
            }
            Self::Cuda(upload) => upload,
        };
        let mut piece = vec![0; PIECE_BYTES];
        (0..bytes).step_by(PIECE_BYTES).try_for_each(|offset| {
            let piece = &mut piece[..PIECE_BYTES.min(bytes - offset)];
            upload.read(offset, piece).map_err(io::Error::other).and_then(|()| take(piece))
        })
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Cpu(unsealed) | Self::Parked(unsealed) => {
                unsealed.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes)
            }
            Self::Cuda(upload) => upload.write(offset, bytes).map_err(io::Error::other)?,
        }
        Ok(())
    }

    /// The handle for executors, and the size that they map.
    pub fn finish(self) -> io::Result<(OwnedFd, usize)> {
        match self {
            Self::Cpu(unsealed) | Self::Parked(unsealed) => {
                unsealed.seal().and_then(|memory| memory.size().map(|size| (memory.into(), size)))
            }
            Self::Cuda(upload) => Ok((upload.memory.handle, upload.memory.bytes)),
        }
    }
}
