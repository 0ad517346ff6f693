//! Puts a chat's turns into an order that its template takes.
//!
//! An agent adds a system message with almost every turn. None may move to the start of the prompt, since all that
//! follows it there would miss the prefix cache.

use serde_json::{Value, json};

use crate::tools::append;

/// What a template does with messages that are not one system message followed by alternating turns.
#[derive(Clone, Copy, Default)]
pub struct Quirks {
    /// It shows none, and raises no error.
    pub drops_system: bool,
    /// It drops or refuses the second of two at the start.
    takes_one_system: bool,
    /// It moves, drops or refuses one that comes later.
    displaces_late_system: bool,
    /// It shows the first one with the last message, and so not at all after a tool's result.
    moves_first_system: bool,
    /// It refuses two of the user's messages in a row.
    must_alternate: bool,
}

impl Quirks {
    /// `render` runs the template, and gives `None` for an error.
    pub fn by_trial(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        // Where the template shows each message, if it does.
        let places = |roles: &[&str]| {
            let content = |index: usize| format!("Trial message {index}.");
            let message = |(index, role)| json!({"role": role, "content": content(index)});
            let text = render(roles.iter().enumerate().map(message).collect())?;
            Some(Vec::from_iter((0..roles.len()).map(|index| text.find(&content(index)))))
        };
        let keeps_order =
            |roles: &[&str]| places(roles).is_some_and(|places| places[0].is_some() && places.is_sorted());
        let shows_first = places(&["system", "user"]).map(|places| places[0].is_some());
        Self {
            drops_system: shows_first == Some(false),
            takes_one_system: shows_first == Some(true) && !keeps_order(&["system", "system", "user"]),
            displaces_late_system: !keeps_order(&["system", "user", "system", "assistant", "system", "user"]),
            moves_first_system: places(&["system", "user", "assistant", "user"])
                .is_some_and(|places| places[1].is_some() && places[0] > places[1]),
            must_alternate: places(&["user", "user"]).is_none(),
        }
    }
}

/// Whether no quirk can matter to a chat without tools.
pub fn are_plain(messages: &[Value]) -> bool {
    messages.windows(2).all(|pair| pair[1]["role"] != "system" && !(is_input(&pair[0]) && pair[1]["role"] == "user"))
}

pub fn place_system_messages(messages: Vec<Value>, quirks: Quirks, has_tools: bool) -> Vec<Value> {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    let (mut placed, mut awaits_user) = (Vec::<Value>::new(), false);
    for (index, message) in messages.into_iter().enumerate() {
        let is_displaced = index >= leading && message["role"] == "system" && quirks.displaces_late_system;
        let joins_last = match placed.last() {
            Some(_) if index < leading => quirks.takes_one_system,
            // A turn of the user's after a tool's result would make templates drop the reasoning before it.
            Some(last) => is_displaced && is_input(last) || awaits_user && message["role"] == "user",
            None => false,
        };
        awaits_user = is_displaced && (awaits_user || !joins_last);
        match placed.last_mut() {
            Some(last) if joins_last => append(last, text(&message)),
            _ if is_displaced => placed.push(json!({"role": "user", "content": message["content"]})),
            _ => placed.push(message),
        }
    }
    if has_tools
        && quirks.moves_first_system
        && let [system, user, ..] = &mut placed[..]
        && (system["role"] == "system" && user["role"] == "user")
    {
        user["content"] = format!("{}\n\n{}", text(system), text(user)).into();
        placed.remove(0);
    }
    placed
}

pub fn join_user_messages(mut messages: Vec<Value>, quirks: Quirks) -> Vec<Value> {
    messages.dedup_by(|message, last| {
        let joins_last = quirks.must_alternate && message["role"] == "user" && is_input(last);
        if joins_last {
            append(last, text(message));
        }
        joins_last
    });
    messages
}

fn is_input(message: &Value) -> bool {
    message["role"] == "user" || message["role"] == "tool"
}

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}
