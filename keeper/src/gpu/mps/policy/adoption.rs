//! Finds out where a GPU's domains stand, after a time without a keeper.

use super::domain::State;
use super::{Client, Command, MpsPolicy, Snapshot, UNKNOWN_CLIENT};
use crate::process::restart::RestartReason;

impl MpsPolicy {
    /// The domain is up once its manager has repeated its report.
    pub fn adopt_manager(&mut self, index: usize) {
        let domain = &mut self.domains[index];
        (domain.state, domain.has_leftover) = (State::Starting, false);
    }

    /// Call it for each domain, once all orphans are in their places. `stranded` are the pids of its executors that are
    /// clients of another daemon than its manager's.
    pub fn resume_domain(&mut self, index: usize, has_logged_fault: bool, stranded: &[u32], snapshot: &Snapshot<'_>) {
        let has_manager = self.domains[index].has_manager();
        if has_logged_fault && !has_manager {
            self.request_kv_checks(snapshot);
            self.commands.push_back(Command::RotateLogs { domain: index });
        }
        self.commands
            .extend(stranded.iter().map(|&pid| Command::Restart { pid, reason: RestartReason::MpsDaemonLost }));
        let domain = &mut self.domains[index];
        if has_manager || domain.has_leftover {
            let assigned = (0..snapshot.instances.len()).filter(|&instance| snapshot.instances[instance].is_assigned);
            let unknown = |instance| Client { pid: UNKNOWN_CLIENT, instance, domain: index, ..Client::default() };
            domain.dead_clients.extend(assigned.map(unknown));
        }
    }
}
