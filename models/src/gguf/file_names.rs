//! What the name of a GGUF file says: which part of a model it is, and how that was quantized.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

/// Each stays open while the model loads.
const PARTS_MAX: usize = 512;
/// Of the names in one message.
const LISTED_MAX: usize = 40;

pub fn is_named(source: &str) -> bool {
    source.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

/// The names of all of a model's files, from that of any one.
pub fn parts(name: &str) -> Result<Vec<String>> {
    let Some((stem, count, extension)) = split(name) else { return Ok(vec![name.into()]) };
    ensure!(count <= PARTS_MAX, "{name} is one of {count} parts, but at most {PARTS_MAX} are supported");
    Ok((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.{extension}")).collect())
}

/// For `STEM-00002-of-00003.gguf`: the stem, how many parts there are, and the extension.
fn split(name: &str) -> Option<(&str, usize, &str)> {
    let number = |digits: &str| {
        digits.parse::<usize>().ok().filter(|_| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let (part, count) = (number(part)?, number(count)?);
    (1..=count).contains(&part).then_some((stem, count, extension))
}

/// Among a repository's files, one of the only model with this tag.
pub fn with_tag<'a>(names: &'a [String], wanted: &str) -> Result<&'a str> {
    let tagged = || names.iter().filter_map(|name| Some((name.as_str(), tag(name)?)));
    let mut found: Vec<_> = tagged().filter(|(_, tag)| tag.eq_ignore_ascii_case(wanted)).map(|(name, _)| name).collect();
    found.sort_unstable();
    found.dedup_by_key(|name| split(name).ok_or(*name));
    match found[..] {
        [name] => Ok(name),
        [] if tagged().next().is_some() => {
            bail!("no GGUF file has the tag {wanted}; there are {}", list(tagged().map(|(_, tag)| tag)))
        }
        [] => match list(names.iter().filter(|name| is_named(name)).cloned()) {
            files if files.is_empty() => bail!("there is no GGUF file, with the tag {wanted} or any other"),
            files => bail!("no GGUF file has the tag {wanted}; name one of these as OWNER/NAME/FILE: {files}"),
        },
        _ => bail!(
            "several GGUF files have the tag {wanted}; name one of these as OWNER/NAME/FILE: {}",
            list(found.into_iter().map(String::from))
        ),
    }
}

fn list(names: impl Iterator<Item = String>) -> String {
    let names: BTreeSet<_> = names.collect();
    let more = (names.len() > LISTED_MAX).then(|| "and more".into());
    names.into_iter().take(LISTED_MAX).chain(more).collect::<Vec<_>>().join(", ")
}

/// The last word of a model's name that is a type, in capitals. `UD-` before it names another mix of types.
fn tag(path: &str) -> Option<String> {
    let name = path.rsplit('/').next().filter(|name| is_named(name))?.to_ascii_uppercase();
    // A vision tower or a prediction head, which has tags like its model's.
    if name.contains("MMPROJ") || name.starts_with("MTP-") {
        return None;
    }
    let is_type = |word: &str| {
        let is_numbered = |kind| word.strip_prefix(kind).is_some_and(|bits| bits.starts_with(char::is_numeric));
        ["Q", "IQ", "TQ", "MXFP", "NVFP"].into_iter().any(is_numbered) || ["F16", "FP16", "BF16", "F32"].contains(&word)
    };
    name.rmatch_indices(['-', '.']).find_map(|(end, _)| {
        let word = name[..end].rfind(['-', '.']).map_or(0, |separator| separator + 1);
        let after_underscores = name[word..end].match_indices('_').map(|(at, _)| word + at + 1);
        let start = [word].into_iter().chain(after_underscores).find(|&start| is_type(&name[start..end]))?;
        let is_dynamic = name[..start].rsplit(['-', '.', '_']).nth(1) == Some("UD");
        Some(format!("{}{}", if is_dynamic { "UD-" } else { "" }, &name[start..end]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_the_whole_of_the_last_type_in_a_models_name() {
        for (name, expected) in [
            ("Qwen3-8B-Q4_K_M.gguf", Some("Q4_K_M")),
            ("qwen2.5-0.5b-instruct-q4_k_m.gguf", Some("Q4_K_M")),
            ("Q8_0/model.i1-IQ4_XS-00002-of-00003.gguf", Some("IQ4_XS")),
            ("Qwen3-8B-UD-Q4_K_M.gguf", Some("UD-Q4_K_M")),
            ("Cloud-Q4_K.gguf", Some("Q4_K")),
            ("gemma_2b_q4_0-it.gguf", Some("Q4_0")),
            ("model-F16-Q6_K.GGUF", Some("Q6_K")),
            ("BF16.gguf", Some("BF16")),
            ("mmproj-model-Q4_K_M.gguf", None),
            ("model.mmproj-f16.gguf", None),
            ("QwQ-32B.gguf", None),
            ("model-Q4_K_M.md", None),
        ] {
            assert_eq!(tag(name).as_deref(), expected, "{name}");
        }
    }

    #[test]
    fn any_part_names_them_all_and_no_name_is_a_fault() {
        assert_eq!(parts("a/b-00002-of-00002.gguf").unwrap(), ["a/b-00001-of-00002.gguf", "a/b-00002-of-00002.gguf"]);
        assert!(parts("b-00001-of-99999.gguf").is_err());
        let pieces = ["-", ".", "_", "/", "é", "UD", "Q4", "00000", "00002", "+0002", "-of-", "-00001-of-00002"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let name = (0..rng.usize(..7)).map(|_| pieces[rng.usize(..pieces.len())]).collect::<String>() + ".gguf";
            let all = parts(&name).unwrap();
            assert!(all.contains(&name), "{name}");
            assert!(tag(&name).is_none_or(|tag| with_tag(&all, &tag).unwrap() == all[0]), "{name}");
        }
    }
}
