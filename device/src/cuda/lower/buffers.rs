//! Where each buffer's values are. Matmuls read BF16 and all else reads `f32`, so a buffer may have both forms.

use super::Lowering;
use crate::cuda::args::{CopyArgs, Launch, NormOutput};
use crate::cuda::driver::Address;
use crate::cuda::layout::{GROUP, padded};
use crate::{Buffer, Op};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Wide,
    Narrow,
}

#[derive(Clone, Copy, Default)]
pub struct Binding {
    /// Each form gets its place at its first use.
    places: [Option<Address>; 2],
    is_current: [bool; 2],
    /// The other place of a buffer that is normalized in place.
    spare: Option<Address>,
    squares: Option<Address>,
    /// If the narrow form is a fused norm's, and so not divided yet: its epsilon.
    pending_norm: Option<f32>,
}

/// What the coming ops do with a buffer's values, until one changes them.
#[derive(Default)]
pub struct Uses {
    pub wide: bool,
    pub narrow: bool,
    is_kept: bool,
}

/// What an op reads in each form, and what it writes.
fn accesses(op: &Op) -> (Vec<Buffer>, Option<Buffer>, Option<Buffer>) {
    match *op {
        Op::Embed { to, .. } => (vec![], None, Some(to)),
        Op::Project { from, to, .. } | Op::ProjectPart { from, to, .. } => (vec![], Some(from), Some(to)),
        Op::ProjectAdd { from, to, .. } => (vec![to], Some(from), Some(to)),
        Op::Experts { from, router, to, .. } => (vec![router, to], Some(from), Some(to)),
        Op::Norm { from, to, .. } | Op::Attend { qkv: from, to, .. } => (vec![from], None, Some(to)),
        Op::NormAdd { from, to, .. } | Op::Multiply { by: from, buffer: to, .. } => (vec![from, to], None, Some(to)),
        Op::DeltaNet { qkvz, ba, to, .. } => (vec![qkvz, ba], None, Some(to)),
        Op::AddPosition { to: buffer, .. }
        | Op::LayerNorm { buffer, .. }
        | Op::Scale { buffer, .. }
        | Op::SoftCap { buffer, .. } => (vec![buffer], None, Some(buffer)),
        Op::KeepOutputRows { .. } => (vec![], None, None),
    }
}

impl Lowering<'_> {
    pub(super) fn width(&self, buffer: Buffer) -> u32 {
        self.program.widths[buffer.0] as u32
    }

    pub(super) fn stride(&self, buffer: Buffer) -> u32 {
        padded(self.program.widths[buffer.0]) as u32
    }

    pub(super) fn uses(&self, buffer: Buffer, ops: &[Op]) -> Uses {
        let mut uses = Uses::default();
        for op in ops {
            let (wide, narrow, written) = accesses(op);
            uses.wide |= wide.contains(&buffer);
            uses.narrow |= narrow == Some(buffer);
            uses.is_kept |= matches!(op, Op::KeepOutputRows { buffer: kept } if *kept == buffer);
            if written == Some(buffer) {
                return uses;
            }
        }
        Uses { wide: uses.wide || buffer == self.program.result, ..uses }
    }

    fn new_place(&mut self, buffer: Buffer, form: Form) -> Address {
        let value_bytes = if form == Form::Wide { size_of::<f32>() } else { size_of::<u16>() };
        self.place(self.rows[self.phase] * self.stride(buffer) as usize * value_bytes)
    }

    /// For a kernel that leaves the buffer's present values in one more form.
    pub(super) fn write_also(&mut self, buffer: Buffer, form: Form) -> Address {
        let address = self.bindings[buffer.0].places[form as usize].unwrap_or_else(|| self.new_place(buffer, form));
        let binding = &mut self.bindings[buffer.0];
        binding.is_current[form as usize] = true;
        *binding.places[form as usize].insert(address)
    }

    /// For a kernel that gives the buffer new values.
    pub(super) fn write(&mut self, buffer: Buffer, form: Form) -> Address {
        self.bindings[buffer.0] = Binding { is_current: [false; 2], pending_norm: None, ..self.bindings[buffer.0] };
        self.write_also(buffer, form)
    }

    /// For a kernel that changes the buffer in place.
    pub(super) fn change(&mut self, buffer: Buffer) -> Address {
        self.read(buffer, Form::Wide);
        self.write(buffer, Form::Wide)
    }

    /// The next write goes to another place than the present values have.
    pub(super) fn move_aside(&mut self, buffer: Buffer) {
        let binding = &mut self.bindings[buffer.0];
        std::mem::swap(&mut binding.places[Form::Wide as usize], &mut binding.spare);
    }

    fn current(&self, buffer: Buffer) -> (Form, Address) {
        let Binding { places, is_current, .. } = self.bindings[buffer.0];
        let form = if is_current[Form::Wide as usize] { Form::Wide } else { Form::Narrow };
        (form, places[form as usize].expect("a buffer is written before it is read"))
    }

    /// Converts the buffer first, if its writer left it only in the other form.
    pub(super) fn read(&mut self, buffer: Buffer, form: Form) -> Address {
        if !self.bindings[buffer.0].is_current[form as usize] {
            let (from, to) = (self.current(buffer), self.write_also(buffer, form));
            self.copy(buffer, from, self.phase, (form, to));
        }
        self.write_also(buffer, form)
    }

    /// What a matmul reads: the values, and the sums of squares and the epsilon of a fused norm.
    pub(super) fn read_for_matmul(&mut self, buffer: Buffer) -> (Address, Address, f32) {
        let Binding { squares, pending_norm, .. } = self.bindings[buffer.0];
        let (squares, epsilon) = squares.zip(pending_norm).unwrap_or_default();
        (self.read(buffer, Form::Narrow), squares, epsilon)
    }

    /// To a new place, because blocks run in no order.
    pub(super) fn keep(&mut self, buffer: Buffer) {
        let from @ (form, _) = self.current(buffer);
        (self.phase, self.bindings[buffer.0]) = (1, Binding::default());
        let to = self.write(buffer, form);
        self.copy(buffer, from, 0, (form, to));
    }

    fn copy(&mut self, buffer: Buffer, from: (Form, Address), from_phase: usize, to: (Form, Address)) {
        self.launches.push(Launch::Copy(CopyArgs {
            step: self.step,
            from: from.1,
            to: to.1,
            stride: self.stride(buffer),
            is_from_narrow: (from.0 == Form::Narrow).into(),
            is_to_narrow: (to.0 == Form::Narrow).into(),
            from_phase: from_phase as u32,
            to_phase: self.phase as u32,
            padding: 0,
        }));
    }

    pub(super) fn squares_bytes(&self, buffer: Buffer) -> usize {
        (self.stride(buffer) as usize / GROUP).next_multiple_of(4) * size_of::<f32>()
    }

    /// Takes the next op, if it is a norm of the whole `stream` that only matmuls read. The kernel that writes the
    /// stream must then begin it, and so cannot be one that is `reading` the norm's place.
    pub(super) fn fuse_norm(&mut self, stream: Buffer, reading: Option<Buffer>) -> NormOutput {
        let [Op::Norm { from, scale, epsilon, to }, ref later @ ..] = *self.ops else { return NormOutput::default() };
        let (uses, is_whole) = (self.uses(to, later), scale.len == self.program.widths[stream.0]);
        if from != stream || !is_whole || uses.wide || uses.is_kept || to == stream || Some(to) == reading {
            return NormOutput::default();
        }
        self.ops = later;
        let (scaled, bytes) = (self.write(to, Form::Narrow), self.rows[self.phase] * self.squares_bytes(to));
        let squares = self.bindings[to.0].squares.unwrap_or_else(|| self.place(bytes));
        self.bindings[to.0] = Binding { squares: Some(squares), pending_norm: Some(epsilon), ..self.bindings[to.0] };
        NormOutput { scale: self.vector(scale), scaled, squares }
    }
}
