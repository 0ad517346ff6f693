//! The thread that talks to the nodes. All that it learns reaches the dispatcher as events.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rustls::ClientConfig;
use standfast_control::RelayOrder;
use standfast_ipc::Bell;
use standfast_journal::Assignment;
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::dispatcher::{Courier, Errand, Event, Outcome};
use crate::link::Link;
use crate::policy::Node;
use crate::survey::{self, Needs};

/// Beyond these, the nodes wait.
const EVENTS_MAX: usize = 256;

pub struct Network {
    runtime: Runtime,
    shared: Arc<Shared>,
}

pub struct Shared {
    pub names: Vec<Arc<str>>,
    pub needs: Needs,
    pub tls: ClientConfig,
    pub patience: Duration,
    /// To each member.
    links: Mutex<BTreeMap<Node, Arc<Link>>>,
    events: mpsc::Sender<Event>,
    bell: Arc<Bell>,
}

impl Network {
    /// It rings `bell` after each event.
    pub fn new(order: &RelayOrder, context: usize, bell: Arc<Bell>) -> Result<(Self, mpsc::Receiver<Event>)> {
        let (events, inbox) = mpsc::channel(EVENTS_MAX);
        let shared = Arc::new(Shared {
            names: order.nodes.iter().map(|name| name.as_str().into()).collect(),
            needs: Needs { model: order.model.clone(), vocabulary: order.facts.fingerprint.vocabulary, context },
            tls: standfast_node_tls::front_config(&order.token)?,
            patience: order.limits.node_timeout,
            links: Mutex::default(),
            events,
            bell,
        });
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok((Self { runtime, shared }, inbox))
    }

    pub fn begin_survey(&self) {
        self.runtime.spawn(survey::run(Arc::clone(&self.shared)));
    }
}

impl Courier for Network {
    type Handle = AbortOnDropHandle<()>;

    fn send(&self, node: &Node, assignment: Assignment, errand: Errand) -> Self::Handle {
        let (shared, link) = (Arc::clone(&self.shared), self.shared.links().get(node).cloned());
        AbortOnDropHandle::new(self.runtime.spawn(async move {
            let tell = |outcome| shared.tell(Event::Outcome(errand, outcome));
            let Some(link) = link else { return tell(Outcome::Declined).await };
            let mut parcels = match link.assign(assignment).await {
                Ok(parcels) => parcels,
                Err(outcome) => return tell(outcome).await,
            };
            loop {
                match parcels.next().await {
                    Ok(parcel) if parcel.is_declined => return tell(Outcome::Declined).await,
                    Ok(parcel) if parcel.end.is_none() => tell(Outcome::Parcel(parcel)).await,
                    Ok(last) => {
                        tokio::spawn(parcels.finish());
                        return tell(Outcome::Parcel(last)).await;
                    }
                    Err(cause) => return tell(Outcome::Lost(cause)).await,
                }
            }
        }))
    }
}

impl Shared {
    pub fn links(&self) -> MutexGuard<'_, BTreeMap<Node, Arc<Link>>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn tell(&self, event: Event) {
        // The receiver ends only with the process.
        let _ = self.events.send(event).await;
        self.bell.ring();
    }
}
