//! XML writes `7` alike for a number and for a string, so only the tool's schema tells what a parameter's text means.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::branches::{STEPS_MAX, Shape, branches, is_raw, kind_of, members};
use crate::normalize::normalize;

/// The types of one tool's parameters.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ParameterTypes {
    listed: BTreeMap<String, Types>,
    others: Option<Types>,
}

/// A bit for each of [`KINDS`], and [`QUOTED`].
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Types(u8);

const KINDS: [&str; 7] = ["string", "integer", "number", "boolean", "null", "array", "object"];
const STRING: u8 = 1;
const INTEGER: u8 = 2;
const ALL: u8 = 0x7f;
/// A grammar would have this parameter written as JSON, so quotes around it are no part of it.
const QUOTED: u8 = 0x80;

impl ParameterTypes {
    pub fn of_each(schemas: impl Iterator<Item = Map<String, Value>>) -> Vec<Self> {
        let mut steps_left = STEPS_MAX;
        let of_one = |mut schema| {
            normalize(&mut schema);
            let (root, mut this) = (Value::Object(schema), Self::default());
            for branch in branches(&root, &root, &mut steps_left) {
                if steps_left == 0 {
                    break;
                }
                let members = members(branch.schema, &mut steps_left);
                for (key, schema, _) in members.listed {
                    this.listed.entry(key.into()).or_insert(Types(0)).0 |= Types::of(&root, schema, &mut steps_left).0;
                }
                this.others = members.others.map(|schema| Types::of(&root, schema, &mut steps_left)).or(this.others);
            }
            this
        };
        schemas.map(of_one).collect()
    }

    pub fn get(&self, key: &str) -> Types {
        self.listed.get(key).copied().or(self.others).unwrap_or(Types(ALL))
    }
}

impl Types {
    /// For a value whose schema is not known.
    pub const ANY: Self = Self(ALL | QUOTED);

    fn of(root: &Value, schema: &Value, steps_left: &mut usize) -> Self {
        let branches = branches(root, schema, steps_left);
        let bits = branches.iter().map(|branch| match (branch.kind, branch.shape) {
            (_, Shape::Values(_)) => branch.values().fold(0, |bits, value| bits | bit(kind_of(value))),
            (Some("number"), _) => bit("number") | INTEGER,
            (Some(kind), _) => bit(kind),
            (None, _) => ALL,
        });
        Self(bits.fold(if is_raw(&branches) { 0 } else { QUOTED }, |all, bits| all | bits))
    }

    /// Whether any text is simply itself, and so can be passed on before it ends.
    pub fn is_text(self) -> bool {
        self.0 == STRING
    }

    pub fn is_quoted(self) -> bool {
        self.0 & QUOTED != 0
    }

    /// The JSON for a value's text. What fits none of the types is kept as well as possible, for the caller to judge.
    pub fn to_json(self, text: &str) -> String {
        let json = match text.trim_ascii() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            json => json,
        };
        let fits = |value: Value| match kind_of(&value) {
            "string" => self.is_quoted(),
            kind => self.0 & bit(kind) != 0 || self.0 & STRING == 0,
        };
        if serde_json::from_str(json).is_ok_and(fits) { json.into() } else { Value::from(text).to_string() }
    }
}

fn bit(kind: &str) -> u8 {
    KINDS.iter().position(|&known| known == kind).map_or(ALL, |index| 1 << index)
}
