//! The end of a server: the replies in flight are finished, with every process still replaced as usual.

use std::time::Duration;

use standfast_control::GatewayOrder;
use standfast_ipc::{Handles, monotonic_now};

use super::{FAREWELL, Supervisor};
use crate::estate::{DRAIN_END, DRAIN_LINEAGE, LINEAGE};

impl Supervisor<'_> {
    /// A second signal cuts it short.
    pub(super) fn drain_connections(&mut self) {
        tracing::info!("finishing the replies in flight; interrupt again to stop at once");
        let until = self.record_drain();
        self.drain_end = Some(until);
        self.porter.close();
        self.gateway.workers().for_each(|gateway| gateway.order(&GatewayOrder::Drain { until }, &[]));
        while self.signals == 1 && !self.is_drained_of_connections() && monotonic_now() < until.saturating_add(FAREWELL)
        {
            self.reception.state().refusal = Some("the server is shutting down".into());
            // Whoever has asked holds a connection until there is an answer.
            if !self.petitions.is_empty() {
                self.make_next_change();
            }
            self.turn();
        }
    }

    fn is_drained_of_connections(&self) -> bool {
        self.has_drained || self.gateway.active().is_none() && self.gateway.crash_loop().is_some()
    }

    /// Only a keeper that goes on with this drain adopts the processes afterwards. Returns when the drain ends.
    fn record_drain(&mut self) -> Duration {
        let (estate, end) =
            (&mut self.family.estate, monotonic_now().saturating_add(self.settings.limits.drain_timeout));
        let end = estate.value(DRAIN_END, || Ok(end)).unwrap_or(end);
        let lineage = estate.0.insert(LINEAGE.into(), Handles::default()).unwrap_or_default();
        estate.0.insert(DRAIN_LINEAGE.into(), lineage);
        for name in [DRAIN_END, DRAIN_LINEAGE, LINEAGE] {
            self.gateway.workers().for_each(|gateway| self.family.bequeath(gateway, name));
        }
        end
    }
}
