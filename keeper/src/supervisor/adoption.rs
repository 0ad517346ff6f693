//! Puts an earlier keeper's children back in their places, and has them repeat their reports.

use std::time::Duration;

use anyhow::Result;
use standfast_control::{Report, Role, Status};
use standfast_ipc::{Handles, monotonic_now};

use super::Supervisor;
use super::placing::DRAINED;
use super::status::HISTORY;
use crate::child::Event;
use crate::model::Tenure;
use crate::survivors::Survivor;
use crate::upgrade;
use crate::worker::Badge;

impl Supervisor<'_> {
    pub fn adopt(&mut self, survivors: Vec<Survivor>, has_fenced_a_keeper: bool) -> Result<()> {
        let Some(alone_since) = survivors.iter().map(|survivor| survivor.alone_since).min() else { return Ok(()) };
        tracing::info!("adopting {} processes", survivors.len());
        let (now, mut reports) = (monotonic_now(), Vec::new());
        for Survivor { peer, own, declared, .. } in survivors {
            let mut worker = self.family.adopt(peer, &own)?;
            worker.is_outdated = upgrade::is_outdated(worker.pid());
            for report in declared {
                reports.push((worker.pid(), serde_json::from_value::<Report>(report)?));
            }
            match worker.badge {
                Badge::Gateway => self.gateway.hire(self.brief(&worker).map(|()| worker), now),
                // Its lane has been removed, and dropping it ends it.
                Badge::Executor { model, .. } if self.models.get(model).is_none_or(|lane| lane.memory.is_none()) => {}
                Badge::Executor { model, .. } => self.models[model].executors.hire(Ok(worker), now),
                Badge::Warden { gpu, .. } => {
                    self.gpus
                        .iter_mut()
                        .find(|ours| ours.name == gpu)
                        .expect("the GPUs are inherited")
                        .adopt_warden(worker);
                }
            }
        }
        (0..self.models.len()).for_each(|index| self.take_up_lane(index));
        let drained: Vec<_> = self.family.estate.find_value(DRAINED)?.unwrap_or_default();
        self.gpus.iter_mut().for_each(|gpu| gpu.is_drained = drained.contains(&gpu.name));
        self.gpus.iter_mut().for_each(|gpu| gpu.reconcile(&mut self.models));
        if let Some(history) = self.family.estate.find_value(HISTORY)? {
            self.continue_history(history, alone_since);
        }
        let cause = match (upgrade::has_just_upgraded(), has_fenced_a_keeper) {
            (true, _) => "upgraded",
            (_, true) => "stalled",
            _ => "died",
        };
        self.record(Role::Keeper, (None, None), cause.into(), now.saturating_sub(alone_since));

        reports.sort_by_key(|(_, report)| if let Report::Active { since, .. } = *report { Some(since) } else { None });
        for (pid, report) in reports {
            self.handle(&Event::Report { pid, report, handles: Handles::default() }, now);
        }
        Ok(())
    }

    fn continue_history(&mut self, history: Status, alone_since: Duration) {
        (self.recoveries, self.recoveries_total) = (history.recoveries.into(), history.recoveries_total);
        self.has_served_all = history.has_served_all;
        for status in history.gpus {
            self.gpus
                .iter_mut()
                .filter(|gpu| gpu.name == status.id)
                .for_each(|gpu| gpu.faults = status.faults.clone().into());
        }
        // A gateway may shut these at any moment.
        for model in
            self.models.iter_mut().filter(|model| history.leaving.iter().any(|lane| lane.lane == model.identity.number))
        {
            model.tenure = Tenure::Leaving;
        }
        self.failed_before = history.models.into_iter().filter(|model| model.weight_bytes == 0).collect();
        let pids: Vec<_> = self.posts().flat_map(|post| post.workers()).map(|worker| worker.pid()).collect();
        for post in self.posts_mut() {
            let mut listed = history.processes.iter();
            let was_active = listed.find(|process| {
                (process.role, &process.model, &process.tenant) == (post.role, &post.model, &post.tenant)
            });
            if was_active.is_some_and(|process| !pids.contains(&process.pid)) {
                // A standby knows when it happened. Otherwise this is the earliest that it can have been.
                let time = if post.members.is_empty() { alone_since } else { monotonic_now() };
                post.note_death("ended while there was no keeper".into(), time);
            }
        }
    }
}
