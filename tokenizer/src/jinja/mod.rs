//! Jinja as transformers runs it, within limits.
//!
//! minijinja counts steps, but has no hook for the size of what a step makes. So the compiled instructions that make
//! values are replaced by calls to our own functions, which check sizes and also follow Python where minijinja does not.

pub mod json;
mod limits;
mod operators;
mod python;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token, Vm, WhitespaceConfig};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub use self::limits::Limits;

const NAME: &str = "chat_template";
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { trim_blocks: true, lstrip_blocks: true, keep_trailing_newline: false };
/// The most instructions that stand for one of the template's own, other than a filter with `*args`.
const FUEL_PER_STEP: u64 = 3;

pub struct Program {
    environment: Environment<'static>,
    main: Instructions<'static>,
    blocks: BTreeMap<&'static str, Instructions<'static>>,
}

impl Program {
    pub fn compile(source: &str, globals: &BTreeMap<String, String>) -> Result<Self, Error> {
        let source = intern(defer_products(source));
        let mut generator = CodeGenerator::new(NAME, source);
        generator.compile_stmt(&machinery::parse(source, NAME, Default::default(), WHITESPACE)?);
        let (main, blocks) = generator.finish();

        let mut environment = Environment::new();
        environment.remove_global("debug");
        environment.add_function("raise_exception", |message: String| Err::<(), _>(template_error(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(template_error)
        });
        environment.add_filter("tojson", json::to_json);
        environment.add_global("documents", ());
        operators::add_to(&mut environment);
        python::add_to(&mut environment);
        for (name, text) in globals {
            environment.add_global(name.clone(), text.clone());
        }
        let blocks = blocks.iter().map(|(&name, block)| (name, instrument(block))).collect();
        Ok(Self { environment, main: instrument(&main), blocks })
    }

    /// Whether it looks this variable up before it sets one of that name itself.
    pub fn reads(&self, variable: &str) -> bool {
        let first_use = each(&self.main).find_map(|instruction| match instruction {
            Instruction::Lookup(name) if *name == variable => Some(true),
            Instruction::StoreLocal(name) if *name == variable => Some(false),
            _ => None,
        });
        first_use == Some(true)
    }

    pub fn run(&self, context: Value, limits: Limits) -> Result<String, Error> {
        let (mut environment, mut text) = (self.environment.clone(), String::new());
        environment.set_fuel(Some(limits.steps * FUEL_PER_STEP));
        limits::begin(limits);
        let mut output = machinery::make_string_output(&mut text);
        let outcome = Vm::new(&environment).eval(&self.main, context, &self.blocks, &mut output, AutoEscape::None);
        let outcome = outcome.map(drop);
        drop(output);
        match outcome {
            Ok(()) if text.len() > limits.bytes => Err(template_error(limits::WRITES_TOO_MUCH)),
            Ok(()) => Ok(text),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(template_error(limits::WORKS_TOO_MUCH)),
            Err(error) => Err(error),
        }
    }
}

/// The compiler works out constant expressions, such as `'x' * 1000000000`, outside all limits. It calls no filter, so
/// each product gets a further factor of 1 that comes from one.
fn defer_products(source: &str) -> String {
    let (mut deferred, mut copied, mut begins_argument) = (String::new(), 0, false);
    // The parser reports any error.
    for (token, span) in machinery::tokenize(source, false, Default::default(), WHITESPACE).map_while(Result::ok) {
        if matches!(token, Token::Mul) && !begins_argument {
            deferred.extend([&source[copied..span.end_offset as usize], " 1|int *"]);
            copied = span.end_offset as usize;
        }
        begins_argument = matches!(token, Token::ParenOpen | Token::Comma);
    }
    deferred + &source[copied..]
}

fn instrument(original: &Instructions<'static>) -> Instructions<'static> {
    let replacements: Vec<_> = each(original).map(replace).collect();
    let mut starts = vec![0];
    for replacement in &replacements {
        starts.push(starts[starts.len() - 1] + replacement.len() as u32);
    }
    let mut instrumented = Instructions::new(NAME, original.source());
    for (index, replacement) in (0..).zip(replacements) {
        for mut instruction in replacement {
            if let Instruction::Iterate(target)
            | Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::BuildMacro(_, target, _) = &mut instruction
            {
                *target = starts[*target as usize];
            }
            instrumented.add_with_line(instruction, original.get_line(index).unwrap_or(1) as u16);
        }
    }
    instrumented
}

/// No template can name these filters itself.
fn replace(instruction: &Instruction<'static>) -> Vec<Instruction<'static>> {
    use Instruction::*;
    let call = |name, arguments| ApplyFilter(name, Some(arguments), !0);
    match instruction {
        Add => vec![call("+", 2)],
        Mul => vec![call("*", 2)],
        Rem => vec![call("%", 2)],
        StringConcat => vec![call("~", 2)],
        Emit => vec![call("{{", 1), Emit],
        EmitRaw(text) => vec![LoadConst(Value::from(*text)), call("{{", 1), Emit],
        ApplyFilter(name, ..) if operators::SELECTING_FILTERS.contains(name) => vec![instruction.clone()],
        ApplyFilter(name, Some(count), _) => vec![LoadConst(Value::from(*name)), call("|", count + 1)],
        // The count of the arguments lies on top of them.
        ApplyFilter(name, None, _) => {
            vec![LoadConst(Value::from(1)), Add, LoadConst(Value::from(*name)), Swap, ApplyFilter("|", None, !0)]
        }
        CallMethod(name @ ("items" | "keys" | "values" | "get"), Some(count)) => {
            vec![LoadConst(Value::from(*name)), call(".", count + 1)]
        }
        BuildList(_) | BuildMap(_) | CallFunction(..) | CallObject(_) => vec![instruction.clone(), call("?", 1)],
        Iterate(_) => vec![instruction.clone(), call("{%", 1)],
        _ => vec![instruction.clone()],
    }
}

fn each<'a>(instructions: &'a Instructions<'static>) -> impl Iterator<Item = &'a Instruction<'static>> {
    (0..).map_while(|index| instructions.get(index))
}

/// Instructions borrow their source. A process keeps each different one, so loading a model again takes no more.
fn intern(source: String) -> &'static str {
    static SOURCES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut sources = SOURCES.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = sources.get(&*source).copied().unwrap_or_else(|| source.leak());
    sources.insert(kept);
    kept
}

fn template_error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
