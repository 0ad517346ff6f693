//! Finds the quantized modules among a checkpoint's tensors, by the names and layouts that each library writes.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use standfast_device::Format;

use super::quantized::{Integers, Packing, Quantized};
use super::tensor::{FLOATS, Layout, Tensor};
use super::transposed::Transposed;
use crate::config::quantized::{Method, Scheme, float_format, integer_format};

/// Takes their tensors away. Each gets the name that its weight would have.
pub fn take_quantized(tensors: &mut HashMap<String, Tensor>, scheme: &Scheme) -> Result<HashMap<String, Quantized>> {
    let stem_of_codes = |(name, tensor): (&String, &Tensor)| {
        let (stem, ending) = name.rsplit_once('.')?;
        let is_narrow = [Dtype::F8_E4M3, Dtype::I8, Dtype::U8].contains(&tensor.dtype);
        (["qweight", "weight_packed"].contains(&ending) || ending == "weight" && is_narrow)
            .then(|| (stem.to_owned(), name.clone()))
    };
    let mut stems: Vec<_> = tensors.iter().filter_map(stem_of_codes).collect();
    stems.sort_unstable();
    let (mut modules, transposed) = (HashMap::new(), Arc::default());
    for (stem, name) in stems {
        let codes = tensors.remove(&name).expect("it was there");
        let (place, mut module) = (codes.place(), Module { tensors, stem: &stem, scheme });
        let quantized = match scheme.method {
            Method::Awq | Method::Gptq { .. } => module.by_column(codes, &transposed),
            Method::Mxfp4 | Method::Scaled => module.by_row(codes),
        };
        modules.insert(format!("{stem}.weight"), quantized.with_context(|| format!("cannot use {place}"))?);
    }
    Ok(modules)
}

struct Module<'a> {
    tensors: &'a mut HashMap<String, Tensor>,
    stem: &'a str,
    scheme: &'a Scheme,
}

impl Module<'_> {
    fn take(&mut self, ending: &str) -> Option<Tensor> {
        self.tensors.remove(&format!("{}.{ending}", self.stem))
    }

    fn require(&mut self, ending: &str) -> Result<Tensor> {
        self.take(ending).with_context(|| format!("the checkpoint lacks its {ending}"))
    }

    /// AWQ and GPTQ, which store each output as a column.
    fn by_column(&mut self, codes: Tensor, transposed: &Arc<Transposed>) -> Result<Quantized> {
        let turn = |tensor: Tensor, dtypes: &[Dtype]| {
            let [rows, columns] = matrix_shape(&tensor, dtypes)?;
            let layout = Layout { transposed: Some(Arc::clone(transposed)), ..Layout::PLAIN };
            anyhow::Ok(Tensor { shape: vec![columns, rows], layout, ..tensor })
        };
        let (codes, zero_points) = (turn(codes, &[Dtype::I32])?, turn(self.require("qzeros")?, &[Dtype::I32])?);
        let scales = turn(self.require("scales")?, &FLOATS)?;
        let (rows, method) = (scales.shape[0], self.scheme.method);
        let bits = bits_of(rows, zero_points.shape[0])?;
        let (columns, packings) = match method {
            Method::Awq => (codes.shape[1], [Packing::AwqRows; 2]),
            _ => (codes.shape[1] * 32 / bits, [Packing::Columns, Packing::Rows]),
        };
        let (spans, group) = self.spans([rows, columns], &scales)?;
        if let Some(groups) = self.take("g_idx") {
            check_order(&groups, columns, spans[1])?;
        }
        let addend = u8::from(method == Method::Gptq { is_v1: true });
        checked(Quantized {
            format: integer_format(bits, group)?,
            shape: [rows, columns],
            codes: Integers { tensor: codes, packing: packings[0], addend: 0 },
            scales,
            spans,
            zero_points: Some(Integers { tensor: zero_points, packing: packings[1], addend }),
            factor: 1.0,
        })
    }

    fn by_row(&mut self, codes: Tensor) -> Result<Quantized> {
        let [rows, stored_columns] = matrix_shape(&codes, &[Dtype::I32, Dtype::I8, Dtype::U8, Dtype::F8_E4M3])?;
        let stated_shape = self.take("weight_shape");
        let (columns, bits) = match codes.dtype {
            Dtype::I32 => {
                let columns = stated_columns(&stated_shape.context("the checkpoint lacks its weight_shape")?)?;
                (columns, bits_of(columns, stored_columns)?)
            }
            Dtype::U8 => (2 * stored_columns, 4),
            _ => (stored_columns, 8),
        };
        let scales = as_matrix(self.take("weight_scale_inv").map_or_else(|| self.require("weight_scale"), Ok)?);
        let (spans, group) = self.spans([rows, columns], &scales)?;
        let format = match codes.dtype {
            Dtype::I32 | Dtype::I8 => integer_format(bits, group)?,
            Dtype::U8 => float_format(bits, Some(spans[1]))?,
            _ => float_format(bits, group)?,
        };
        let scale_types: &[_] = match format {
            Format::Nvfp4 => &[Dtype::F8_E4M3],
            Format::Mxfp4 => &[Dtype::U8, Dtype::F8_E8M0],
            _ => &[Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F8_E8M0],
        };
        matrix_shape(&scales, scale_types)?;
        if let Some(groups) = self.take("weight_g_idx") {
            check_order(&groups, columns, spans[1])?;
        }
        let is_integer = matches!(format, Format::Int4 { .. } | Format::Int8 { .. });
        let signed = |tensor: Tensor| {
            let addend = if tensor.dtype == Dtype::I8 { 1 << (bits - 1) } else { 0 };
            Integers { tensor, packing: Packing::Columns, addend }
        };
        let zero_points = is_integer.then(|| self.take("weight_zero_point")).flatten().map(|tensor| match tensor.dtype {
            Dtype::I32 => Integers { tensor, packing: Packing::Rows, addend: 0 },
            _ => signed(as_matrix(tensor)),
        });
        let factor = if format == Format::Nvfp4 { self.factor()? } else { 1.0 };
        checked(Quantized { format, shape: [rows, columns], codes: signed(codes), scales, spans, zero_points, factor })
    }

    /// compressed-tensors divides by its own, and ModelOpt multiplies.
    fn factor(&mut self) -> Result<f32> {
        let divisor = self.take("weight_global_scale");
        let (is_divisor, mut value) = (divisor.is_some(), [0.0]);
        let tensor = divisor.map_or_else(|| self.require("weight_scale_2"), Ok)?;
        ensure!(tensor.values() == 1 && FLOATS.contains(&tensor.dtype), "{} is not one number", tensor.name);
        tensor.read_f32(0, &mut value)?;
        let factor = if is_divisor { value[0].recip() } else { value[0] };
        ensure!(factor.is_finite(), "{} is {}", tensor.name, value[0]);
        Ok(factor)
    }

    /// The rows and columns that share a scale, and the group size unless that is a whole row.
    fn spans(&self, shape: [usize; 2], scales: &Tensor) -> Result<([usize; 2], Option<usize>)> {
        let span = |axis: usize| self.scheme.span(axis, shape[axis], scales.shape[axis]);
        let spans = (scales.shape.len() == 2).then(|| span(0).zip(span(1))).flatten();
        let (rows, columns) = spans.with_context(|| unfit(scales))?;
        Ok(([rows, columns], (scales.shape[1] > 1).then_some(columns)))
    }
}

fn checked(module: Quantized) -> Result<Quantized> {
    let bits = module.format.quantized_bits().expect("it is quantized");
    let scales = [module.scales.shape[0], module.scales.shape[1]];
    for (integers, shape) in [(&module.codes, module.shape)].into_iter().chain(module.zero_points.as_ref().zip(Some(scales))) {
        ensure!(integers.fits(shape, bits), unfit(&integers.tensor));
    }
    Ok(module)
}

fn unfit(tensor: &Tensor) -> String {
    format!("the type and shape of {} do not fit the module's other tensors", tensor.name)
}

fn matrix_shape(tensor: &Tensor, dtypes: &[Dtype]) -> Result<[usize; 2]> {
    match tensor.shape[..] {
        [rows, columns] if rows > 0 && columns > 0 && dtypes.contains(&tensor.dtype) => Ok([rows, columns]),
        _ => bail!("{} is {} with the shape {:?}, which is not supported", tensor.name, tensor.dtype, tensor.shape),
    }
}

/// One value for the tensor or for each row has fewer dimensions, and ModelOpt's for blocks have more.
fn as_matrix(tensor: Tensor) -> Tensor {
    let shape = match tensor.shape[..] {
        [] => vec![1, 1],
        [rows] => vec![rows, 1],
        [rows, 1, columns, 1] => vec![rows, columns],
        _ => return tensor,
    };
    Tensor { shape, ..tensor }
}

/// Of `count` integers that take this many words.
fn bits_of(count: usize, words: usize) -> Result<usize> {
    let bits = [4, 8].into_iter().find(|bits| count.div_ceil(32 / bits) == words);
    bits.context("its integers have neither 4 nor 8 bits")
}

fn stated_columns(shape: &Tensor) -> Result<usize> {
    ensure!(shape.shape == [2] && [Dtype::I32, Dtype::I64].contains(&shape.dtype), unfit(shape));
    // The low half of an I64 comes first.
    let mut columns = [0u32];
    shape.read(shape.dtype.bitsize() / 32, &mut columns).map(|()| columns[0] as usize)
}

/// `groups` has each column's group.
fn check_order(groups: &Tensor, columns: usize, span: usize) -> Result<()> {
    ensure!(groups.shape == [columns] && groups.dtype == Dtype::I32, unfit(groups));
    let mut ids = vec![0u32; columns];
    groups.read(0, &mut ids)?;
    let is_in_order = ids.iter().enumerate().all(|(column, &id)| id as usize == column / span);
    ensure!(is_in_order, "{} reorders its columns, and act-order is not supported", groups.name);
    Ok(())
}
