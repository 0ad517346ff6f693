//! Parses `response_format`, the Responses API's `text.format`, and vLLM's `structured_outputs` and `guided_*`.

use serde_json::{Map, Value};
use standfast_grammar::{TextGrammar, lexeme, literal, rewrite_sets};

use super::Endpoint;
use crate::api::fields::Fields;
use crate::api::grammar::{Answer, AnswerForm, SCHEMAS_MAX};
use crate::error::ApiError;

type FormParser = fn(&Fields<'_>, &str) -> Result<AnswerForm, ApiError>;

/// Each constraint's name in `structured_outputs`, the path of that, and its older name.
const CONSTRAINTS: [(&str, &str, &str, FormParser); 4] = [
    ("json", "structured_outputs.json", "guided_json", schema),
    ("regex", "structured_outputs.regex", "guided_regex", regex),
    ("choice", "structured_outputs.choice", "guided_choice", choice),
    ("grammar", "structured_outputs.grammar", "guided_grammar", grammar),
];

pub fn parse(fields: &Fields<'_>) -> Result<Option<Answer>, ApiError> {
    fields.limit_size("response_format", SCHEMAS_MAX)?;
    parse_with(fields, fields.object("response_format")?.as_ref(), Endpoint::Chat)
}

/// `format` is the endpoint's own field for this.
pub fn parse_with(
    fields: &Fields<'_>,
    format: Option<&Fields<'_>>,
    endpoint: Endpoint,
) -> Result<Option<Answer>, ApiError> {
    let mut answers = Vec::from_iter(format.map(|format| parse_format(format, endpoint)).transpose()?.flatten());
    fields.limit_size("structured_outputs", SCHEMAS_MAX)?;
    let structured = fields.object("structured_outputs")?;
    if let Some(structured) = &structured {
        structured.unsupported("structural_tag", &[])?;
        let param = "structured_outputs.json_object";
        answers.extend(structured.flag("json_object")?.then(|| Answer { param, form: any_object() }));
    }
    for (name, path, older_name, parse) in CONSTRAINTS {
        fields.limit_size(older_name, SCHEMAS_MAX)?;
        for (fields, name, param) in [(structured.as_ref(), name, path), (Some(fields), older_name, older_name)] {
            if let Some(fields) = fields.filter(|fields| fields.raw(name).is_some()) {
                answers.push(Answer { param, form: parse(fields, name)? });
            }
        }
    }
    match &answers[..] {
        [first, second, ..] => Err(ApiError::invalid(second.param, format!("excludes `{}`", first.param))),
        _ => Ok(answers.pop()),
    }
}

fn parse_format(format: &Fields<'_>, endpoint: Endpoint) -> Result<Option<Answer>, ApiError> {
    let form = match format.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        "json_object" => any_object(),
        "json_schema" if endpoint == Endpoint::Responses => json_schema(format)?,
        "json_schema" => json_schema(&format.require_object("json_schema")?)?,
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    Ok(Some(Answer { param: if endpoint == Endpoint::Responses { "text.format" } else { "response_format" }, form }))
}

fn json_schema(fields: &Fields<'_>) -> Result<AnswerForm, ApiError> {
    Ok(AnswerForm::Json(rewrite_sets(fields.require("schema")?, fields.flag("strict")?)))
}

fn any_object() -> AnswerForm {
    AnswerForm::Json(Map::from_iter([("type".into(), "object".into())]))
}

/// It may also come as text.
fn schema(fields: &Fields<'_>, name: &str) -> Result<AnswerForm, ApiError> {
    let schema: Map<String, Value> = if fields.starts_with(name, '"') {
        serde_json::from_str(&fields.require::<String>(name)?).map_err(|error| fields.invalid(name, error))?
    } else {
        fields.require(name)?
    };
    Ok(AnswerForm::Json(rewrite_sets(schema, false)))
}

fn regex(fields: &Fields<'_>, name: &str) -> Result<AnswerForm, ApiError> {
    Ok(AnswerForm::Rule(lexeme(&fields.require::<String>(name)?)))
}

fn choice(fields: &Fields<'_>, name: &str) -> Result<AnswerForm, ApiError> {
    match &fields.require::<Vec<String>>(name)?[..] {
        [] => Err(fields.invalid(name, "must not be empty")),
        texts => Ok(AnswerForm::Rule(Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | "))),
    }
}

fn grammar(fields: &Fields<'_>, name: &str) -> Result<AnswerForm, ApiError> {
    let grammar = TextGrammar::parse(&fields.require::<String>(name)?).map_err(|error| fields.invalid(name, error))?;
    Ok(AnswerForm::Rule(grammar.to_rule()))
}
