//! `quantization_config`. It is read before the download, to refuse what no weight format can hold.
//!
//! Which modules are quantized, and to how many bits, is left to their tensors. What it says of activations, keys and
//! values is passed over: those keep the server's own formats.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use standfast_device::Format;

use super::{Family, Fields};
use crate::files::Files;

/// Where earlier versions of ModelOpt wrote it.
pub const MODEL_OPT_FILE: &str = "hf_quant_config.json";

#[derive(Clone, Debug)]
pub struct Scheme {
    pub method: Method,
    /// The most compact format that it names.
    pub smallest: Format,
    /// The rows, and the columns, that it says share a scale.
    spans: [Vec<usize>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Awq,
    /// Its first version stores each zero point less one.
    Gptq {
        is_v1: bool,
    },
    /// As gpt-oss has its experts.
    Mxfp4,
    /// compressed-tensors, ModelOpt and transformers' FP8, which share their tensors' names and layouts.
    Scaled,
}

impl Scheme {
    pub fn read(fields: &Fields, family: Family) -> Result<Option<Self>> {
        let Some(json) = fields.get::<Value>("quantization_config")? else { return Ok(None) };
        let scheme = match json["quant_method"].as_str().unwrap_or("an unnamed method") {
            "awq" => awq(&json),
            "gptq" => gptq(&json),
            "compressed-tensors" => compressed_tensors(&json),
            "fp8" => fp8(&json),
            "mxfp4" if family == Family::GptOss => Ok(Self::new(Method::Mxfp4, Format::Mxfp4, None)),
            _ if json.get("quant_algo").is_some() => model_opt(&json),
            method if method.starts_with("modelopt") => model_opt(&json["quantization"]),
            method => bail!(
                "checkpoints quantized with {method} are not supported; serve one in AWQ, GPTQ, compressed-tensors, FP8 \
                 or NVFP4, a GGUF file, or the BF16 one with --quantize"
            ),
        };
        scheme.map(Some).context("quantization_config")
    }

    pub fn read_model_opt_file(files: &Files) -> Result<Option<Self>> {
        let Some(json) = files.find_json::<Value>(MODEL_OPT_FILE)? else { return Ok(None) };
        // Only keys and values may have been quantized.
        let scheme = json["quantization"].get("quant_algo").is_none_or(|name| !name.is_null());
        scheme.then(|| model_opt(&json["quantization"])).transpose().context(MODEL_OPT_FILE)
    }

    fn new(method: Method, smallest: Format, group: Option<usize>) -> Self {
        Self { method, smallest, spans: [Vec::new(), group.into_iter().collect()] }
    }

    /// How many of `len` rows (on axis 0) or columns share each of `scales`. The last may have fewer.
    pub fn span(&self, axis: usize, len: usize, scales: usize) -> Option<usize> {
        let stated = self.spans[axis].iter().copied().find(|&span| len.div_ceil(span) == scales);
        stated.or((scales > 0 && len.is_multiple_of(scales)).then(|| len / scales))
    }
}

/// `group` is `None` if a row has one scale. So it is for the next.
pub fn integer_format(bits: usize, group: Option<usize>) -> Result<Format> {
    let block = [128, 64, 32].into_iter().find(|&block| group.is_none_or(|group| group.is_multiple_of(block)));
    let block = block.with_context(|| {
        format!("the group size {} is not supported; multiples of 32 and whole rows are", group.unwrap_or(0))
    })?;
    match bits {
        4 => Ok(Format::Int4 { block }),
        8 => Ok(Format::Int8 { block }),
        _ => bail!("integers of {bits} bits are not supported; 4 and 8 bits are"),
    }
}

pub fn float_format(bits: usize, group: Option<usize>) -> Result<Format> {
    match (bits, group) {
        (8, Some(group)) if !group.is_multiple_of(128) => {
            bail!("FP8 with the group size {group} is not supported; multiples of 128, rows and tensors are")
        }
        (8, _) => Ok(Format::Fp8),
        (4, Some(16)) => Ok(Format::Nvfp4),
        (4, Some(32)) => Ok(Format::Mxfp4),
        (4, _) => bail!("four-bit floats are supported only with the group sizes 16 (NVFP4) and 32 (MXFP4)"),
        _ => bail!("floats of {bits} bits are not supported; 4 and 8 bits are"),
    }
}

fn awq(json: &Value) -> Result<Scheme> {
    for name in ["version", "format", "checkpoint_format"] {
        one_of(json, name, &["gemm"])?;
    }
    ensure!(json["backend"] != "llm-awq", "the AWQ backend llm-awq is not supported");
    ensure!(json["zero_point"] != false, "AWQ without zero points is not supported");
    let (bits, group) = (size(json, "bits")?.unwrap_or(4), size(json, "group_size")?);
    ensure!(bits == 4, "AWQ with {bits} bits is not supported; 4 bits are");
    Ok(Scheme::new(Method::Awq, integer_format(bits, group)?, group))
}

fn gptq(json: &Value) -> Result<Scheme> {
    let versions = ["gptq", "gptq_v2"];
    let version = one_of(json, "checkpoint_format", &versions)?.or(one_of(json, "format", &versions)?);
    one_of(json, "pack_dtype", &["int32"])?;
    ensure!(json["is_marlin_format"] != true, "GPTQ in Marlin's layout is not supported");
    ensure!(json["rotation"].is_null(), "GPTQ with a rotation is not supported");
    let (bits, group) = (size(json, "bits")?.context("bits is missing")?, size(json, "group_size")?);
    ensure!(
        json["desc_act"] != true || json["static_groups"] == true || group.is_none(),
        "GPTQ with act-order (desc_act) is not supported; choose a checkpoint without it, or one in AWQ"
    );
    let mut smallest = integer_format(bits, group)?;
    // Some modules may have settings of their own.
    for module in json["dynamic"].as_object().into_iter().flat_map(|modules| modules.values()) {
        let format = integer_format(size(module, "bits")?.unwrap_or(bits), size(module, "group_size")?)?;
        smallest = smaller(smallest, format);
    }
    Ok(Scheme::new(Method::Gptq { is_v1: version != Some("gptq_v2") }, smallest, group))
}

fn compressed_tensors(json: &Value) -> Result<Scheme> {
    const FORMATS: [&str; 7] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ];
    one_of(&json["sparsity_config"], "format", &["dense"]).context("sparsity_config")?;
    let transforms = members(&json["transform_config"]["config_groups"]);
    for applied in transforms.flat_map(|transform| transform["apply"].as_array().into_iter().flatten()) {
        // These have been multiplied into the weights.
        one_of(applied, "location", &["weight_input", "weight_output"]).context("transform_config")?;
    }
    let mut scheme = Scheme::new(Method::Scaled, Format::Bf16, None);
    for group in members(&json["config_groups"]).filter(|group| !group["weights"].is_null()) {
        one_of(if group["format"].is_null() { json } else { group }, "format", &FORMATS)?;
        let weights = &group["weights"];
        ensure!(
            !(weights["actorder"] == true || weights["actorder"] == "group" || weights["actorder"] == "dynamic"),
            "act-order by group (actorder) is not supported; choose a checkpoint with `weight` or none there"
        );
        let (rows, columns) = block(&weights["block_structure"])?.unzip();
        let (bits, group) = (size(weights, "num_bits")?.unwrap_or(8), columns.or(size(weights, "group_size")?));
        let format = match one_of(weights, "type", &["int", "float"])? {
            Some("float") => float_format(bits, group)?,
            _ => integer_format(bits, group)?,
        };
        scheme.smallest = smaller(scheme.smallest, format);
        scheme.spans[0].extend(rows);
        scheme.spans[1].extend(group);
    }
    Ok(scheme)
}

fn fp8(json: &Value) -> Result<Scheme> {
    one_of(json, "fmt", &["e4m3"])?;
    let (rows, columns) = block(&json["weight_block_size"])?.unzip();
    let spans = [rows, columns].map(Vec::from_iter);
    Ok(Scheme { method: Method::Scaled, smallest: float_format(8, columns)?, spans })
}

fn model_opt(json: &Value) -> Result<Scheme> {
    const ALGORITHMS: [&str; 5] = ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"];
    let is_mixed = json["quant_algo"] == "MIXED_PRECISION";
    let mut smallest = Format::Fp8;
    for module in members(&json["quantized_layers"]).chain((!is_mixed).then_some(json)) {
        if one_of(module, "quant_algo", &ALGORITHMS)?.context("quant_algo is missing")?.ends_with("NVFP4") {
            let stated = size(module, "group_size")?.or(size(&module["config_groups"]["group_0"]["weights"], "group_size")?);
            let group = stated.unwrap_or(16);
            ensure!(group == 16, "NVFP4 with the group size {group} is not supported; 16 is");
            smallest = Format::Nvfp4;
        }
    }
    Ok(Scheme::new(Method::Scaled, smallest, None))
}

fn smaller(first: Format, second: Format) -> Format {
    std::cmp::min_by_key(first, second, |format| format.quantized_bits().unwrap_or(16))
}

fn members(json: &Value) -> impl Iterator<Item = &Value> {
    json.as_object().into_iter().flat_map(|members| members.values())
}

/// `None` if it is absent or null. Capitals make no difference.
fn one_of(json: &Value, name: &str, supported: &[&'static str]) -> Result<Option<&'static str>> {
    let Some(value) = json.get(name).filter(|value| !value.is_null()) else { return Ok(None) };
    let found = supported.iter().find(|known| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(known)));
    let found = found.with_context(|| format!("{name} {value} is not supported, only {}", supported.join(", ")))?;
    Ok(Some(found))
}

/// `None` also for -1, which stands for a whole row.
fn size(json: &Value, name: &str) -> Result<Option<usize>> {
    let Some(value) = json.get(name).filter(|value| !value.is_null() && **value != -1) else { return Ok(None) };
    let size = value.as_u64().filter(|&size| size > 0).and_then(|size| usize::try_from(size).ok());
    size.map(Some).with_context(|| format!("{name} is {value}, but must be a positive integer"))
}

/// The rows and columns that share a scale.
fn block(json: &Value) -> Result<Option<(usize, usize)>> {
    let block = serde_json::from_value::<Option<(usize, usize)>>(json.clone()).ok();
    let block = block.filter(|block| block.is_none_or(|(rows, columns)| rows > 0 && columns > 0));
    block.with_context(|| format!("the block {json} is not a number of rows and one of columns"))
}
