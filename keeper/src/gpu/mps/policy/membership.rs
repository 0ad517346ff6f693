//! Whether a GPU's executors run under MPS, in which domain, and how they get there.
//!
//! An executor cannot join or leave MPS, so it is replaced as in an upgrade: the standby first, which then takes over.

use std::cmp::Reverse;

use anyhow::{Result, ensure};

use super::domain::{FaultDomain, State};
use super::{Command, MpsPolicy, Snapshot};
use crate::process::failover::member::Stage;
use crate::process::restart::RestartReason;

/// Where a new process runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    OutsideMps,
    /// As a client of the domain's daemon, if that has one.
    Domain(usize),
}

impl MpsPolicy {
    /// A fault under MPS reaches all its clients, so MPS is used only where they gain from it.
    pub(super) fn needs_mps(&self, snapshot: &Snapshot<'_>) -> bool {
        let Some(first) = snapshot.residents().next() else { return false };
        // A model that is being replaced has two instances, but only for a while.
        let is_shared = snapshot.residents().any(|other| (other.model, other.tenant) != (first.model, first.tenant));
        is_shared || snapshot.residents().any(|instance| instance.has_share) || self.is_exclusive
    }

    pub fn uses_mps(&self, snapshot: &Snapshot<'_>) -> bool {
        self.needs_mps(snapshot) && !self.domains.iter().all(FaultDomain::is_without_mps)
    }

    /// Whether a model can have a standby beside its executor.
    pub fn has_room_for_standbys(&self) -> bool {
        !self.is_exclusive || !self.domains[0].is_without_mps()
    }

    /// For a child that makes or measures memory. `None` while MPS is starting or stopping.
    ///
    /// It stays outside MPS, unless the compute mode is exclusive and the MPS server has the GPU's one context.
    pub fn place_helper(&self, snapshot: &Snapshot<'_>) -> Result<Option<Placement>> {
        Ok(match self.domains[0].state {
            _ if !self.is_exclusive => Some(Placement::OutsideMps),
            State::WithoutMps => {
                ensure!(
                    snapshot.executors.is_empty(),
                    "in an exclusive compute mode without MPS, a GPU has room for one executor; remove the other \
                     model first, or set the mode to DEFAULT with nvidia-smi"
                );
                Some(Placement::OutsideMps)
            }
            State::Up => Some(Placement::Domain(0)),
            State::Down if !self.needs_mps(snapshot) && self.dying_servers.is_empty() => Some(Placement::OutsideMps),
            _ => None,
        })
    }

    /// Where an instance's next executor runs, if it can start now: in the home domain, or in the other one for a
    /// standby.
    pub fn place_executor(&self, instance: usize, snapshot: &Snapshot<'_>) -> Option<Placement> {
        if self.is_exclusive {
            if self.suspects.instance_to_try_alone(snapshot).is_some_and(|chosen| chosen != instance) {
                return None;
            }
        } else if !self.needs_mps(snapshot) || !self.suspects.is_empty() {
            return Some(Placement::OutsideMps);
        }
        // At first it pays to wait for home. Later, streams are waiting, and any domain will do.
        let others = (0..self.domains.len()).filter(|_| snapshot.instances[instance].has_started);
        let has_place =
            |&index: &usize| self.domains[index].takes_clients() && self.is_vacant(index, instance, snapshot);
        [self.home(snapshot)].into_iter().chain(others).find(has_place).map(Placement::Domain)
    }

    fn is_vacant(&self, index: usize, instance: usize, snapshot: &Snapshot<'_>) -> bool {
        self.domains.len() == 1 || snapshot.executors_in(index).all(|executor| executor.instance != instance)
    }

    /// The home domain is the one with the most active executors, if that is under MPS. In a tie, the one with the
    /// oldest wins.
    fn home(&self, snapshot: &Snapshot<'_>) -> usize {
        let rank = |&index: &usize| {
            let actives = || snapshot.executors_in(index).filter(|executor| executor.stage == Stage::Active);
            let seniority = actives().map(|executor| Reverse(executor.stage_since)).max();
            (!self.domains[index].is_without_mps(), actives().count(), seniority)
        };
        (0..self.domains.len()).rev().max_by_key(rank).unwrap_or(0)
    }

    /// Retires one misplaced executor of each instance that is at rest.
    pub(super) fn move_executors(&mut self, snapshot: &Snapshot<'_>) {
        for instance in 0..snapshot.instances.len() {
            if let Some((pid, change)) = self.find_misplaced(instance, snapshot) {
                self.commands.push_back(Command::Restart { pid, reason: RestartReason::MpsMembership(change) });
            }
        }
    }

    fn find_misplaced(&self, instance: usize, snapshot: &Snapshot<'_>) -> Option<(u32, &'static str)> {
        let facts = &snapshot.instances[instance];
        if !(facts.is_assigned && facts.is_at_rest && self.suspects.is_empty()) {
            return None;
        }
        let find = |stage| snapshot.executors_of(instance).find(|executor| executor.stage == stage);
        let (active, standby) = (find(Stage::Active)?, find(Stage::Standby)?);
        if !self.needs_mps(snapshot) {
            return match (active.domain, standby.domain) {
                (_, Some(_)) => Some((standby.pid, "replaced to leave MPS")),
                (Some(_), None) => Some((active.pid, "handed over to leave MPS")),
                (None, None) => None,
            };
        }
        let is_up = |index: usize| matches!(self.domains[index].state, State::Up);
        match (active.domain, standby.domain) {
            (_, None) => {
                let has_place =
                    (0..self.domains.len()).any(|index| is_up(index) && self.is_vacant(index, instance, snapshot));
                has_place.then_some((standby.pid, "replaced to join MPS"))
            }
            (_, Some(standby_domain)) if !is_up(standby_domain) || !standby.is_confirmed => None,
            (None, Some(_)) => Some((active.pid, "handed over to join MPS")),
            // Two busy servers take turns on the GPU, so an executor that has failed over alone moves back.
            (Some(present), Some(standby_domain)) => {
                let is_alone = present != standby_domain
                    && standby_domain == self.home(snapshot)
                    && snapshot.residents().count() > 1;
                is_alone.then_some((active.pid, "handed over to join the other executors"))
            }
        }
    }
}
