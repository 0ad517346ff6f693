//! Matrices whose rows are columns in their file. A column is spread over all of a matrix, so the last few are kept in
//! memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

/// Threads read up to three stacked modules at once, and each has codes, scales and zero points.
const KEPT_MAX: usize = 9;
/// The columns that are turned together: a cache line of four-byte values.
const STRIP: usize = 16;

/// A tensor's name and offset.
type Key = (String, u64);

/// The most recently read comes last.
#[derive(Default)]
pub struct Transposed(Mutex<VecDeque<(Key, Arc<Vec<u8>>)>>);

impl Transposed {
    /// `read` gives the file's `rows`, whose values have `value_bytes` each. The result has one column after the other.
    pub fn get(
        &self,
        (name, offset): (&str, u64),
        [rows, value_bytes]: [usize; 2],
        read: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Arc<Vec<u8>>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = kept.iter().rposition(|(key, _)| key.1 == offset && key.0 == name);
        let (key, columns) = match found.and_then(|index| kept.remove(index)) {
            Some(entry) => entry,
            None => {
                let excess = (kept.len() + 1).saturating_sub(KEPT_MAX);
                kept.drain(..excess);
                let columns = match value_bytes {
                    2 => transpose::<2>(&read()?, rows),
                    4 => transpose::<4>(&read()?, rows),
                    _ => unreachable!("the tensors' types have been checked"),
                };
                ((name.into(), offset), Arc::new(columns))
            }
        };
        kept.push_back((key, Arc::clone(&columns)));
        Ok(columns)
    }
}

fn transpose<const BYTES: usize>(stored: &[u8], rows: usize) -> Vec<u8> {
    let stored: &[[u8; BYTES]] = stored.as_chunks().0;
    let (columns, mut turned) = (stored.len() / rows, vec![[0; BYTES]; stored.len()]);
    for first_column in (0..columns).step_by(STRIP) {
        for row in 0..rows {
            for column in first_column..columns.min(first_column + STRIP) {
                turned[column * rows + row] = stored[row * columns + column];
            }
        }
    }
    turned.into_flattened()
}
