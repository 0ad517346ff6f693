//! Compiles grammars on a thread of its own, so that neither a large schema nor a takeover holds up other streams.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, iter, thread};

use standfast_grammar::{Guide, Lexicon, STACK_BYTES};
use standfast_journal::Counters;

/// A tenant tends to use a few schemas again and again.
const KEPT_GRAMMARS: usize = 16;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Starts on a guide for a tenant's grammar, which has followed the reply so far. A `None` may come first, which
/// only tests whether anybody still waits.
pub type Compiler = Box<dyn Fn(&str, &str, &[u32]) -> Receiver<Option<Guide>>>;

struct Order {
    /// With the tenant, since the speed of a kept grammar would tell one tenant of another's.
    key: (String, String),
    reply: Vec<u32>,
    answer: Sender<Option<Guide>>,
}

struct Source {
    spellings: String,
    end_tokens: Vec<u32>,
    lexicon: OnceLock<Lexicon>,
}

/// `wake` is called whenever a guide is ready.
pub fn start(
    spellings: String,
    end_tokens: Vec<u32>,
    counters: &'static Counters,
    wake: impl Fn() + Send + 'static,
) -> io::Result<Compiler> {
    let source = Arc::new(Source { spellings, end_tokens, lexicon: OnceLock::new() });
    let ((orders, inbox), early) = (mpsc::channel(), Arc::clone(&source));
    // A standby gets ready for grammars once the model has had one. Otherwise that memory is saved.
    crate::in_background(move || {
        thread::sleep(LOOK_INTERVAL);
        while counters.grammars.load(Relaxed) == 0 {
            thread::sleep(LOOK_INTERVAL);
        }
        early.lexicon();
    });
    thread::Builder::new()
        .name("grammars".into())
        .stack_size(STACK_BYTES)
        .spawn(move || compile(&source, inbox, wake))?;
    Ok(Box::new(move |tenant, grammar, reply| {
        counters.grammars.fetch_add(1, Relaxed);
        let (answer, guide) = mpsc::channel();
        // If the thread has panicked, the guide never comes, and its request fails.
        let _ = orders.send(Order { key: (tenant.into(), grammar.into()), reply: reply.into(), answer });
        guide
    }))
}

/// Tenants take turns.
fn compile(source: &Source, inbox: Receiver<Order>, wake: impl Fn()) {
    let (mut kept, mut queues) = (VecDeque::<(_, Guide)>::new(), BTreeMap::<_, VecDeque<_>>::new());
    loop {
        let Ok(first) = queues.is_empty().then(|| inbox.recv()).transpose() else { return };
        for order in first.into_iter().chain(inbox.try_iter()) {
            queues.entry(order.key.0.clone()).or_default().push_back(order);
        }
        for queue in queues.values_mut() {
            let mut wanted = iter::from_fn(|| queue.pop_front()).filter(|order| order.answer.send(None).is_ok());
            let Some(Order { key, reply, answer }) = wanted.next() else { continue };
            let known = kept.iter().position(|(known, _)| *known == key).and_then(|index| kept.remove(index));
            let fresh = known.map_or_else(|| source.lexicon().guide(&key.1), |(_, guide)| guide);
            let mut guide = fresh.duplicate();
            reply.into_iter().for_each(|token| guide.follow(token));
            let _ = answer.send(Some(guide));
            wake();
            kept.push_front((key, fresh));
            kept.truncate(KEPT_GRAMMARS);
        }
        queues.retain(|_, queue| !queue.is_empty());
    }
}

impl Source {
    /// Both threads may build one, so that a request never waits for the one in the background.
    fn lexicon(&self) -> &Lexicon {
        self.lexicon.get().unwrap_or_else(|| {
            let spellings = self.spellings.split(',').map(|digits| hex::decode(digits).unwrap_or_default());
            let built = Lexicon::new(spellings.collect(), &self.end_tokens);
            standfast_ipc::trim_heap();
            self.lexicon.get_or_init(|| built)
        })
    }
}
