use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use standfast_control::{Report, Role};

use crate::child::Child;

/// Crashes in quick succession that are still answered at once.
const CRASHES_TOLERATED: u32 = 3;
/// A crash this long after the last one starts the count again.
const CRASH_MEMORY: Duration = Duration::from_secs(30);
const DELAY_FIRST: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(10);
/// Starting a process takes a core for some milliseconds, which must not add to a successor's first step.
const SPARE_DELAY: Duration = Duration::from_millis(50);

/// A job that must always be done by one process, and the spare that may wait to take it over.
///
/// Times are readings of the monotonic clock.
pub struct Post {
    role: Role,
    pub wants_spare: bool,
    is_hiring: bool,
    pub members: Vec<Member>,
    pub has_been_active: bool,
    /// The active member's number among the journal's takeovers.
    takeover: u64,
    /// A takeover is often reported before the death that caused it, so each waits here for the other.
    deaths: VecDeque<(String, Duration)>,
    takeovers: VecDeque<(Duration, Duration)>,
    crashes: u32,
    last_crash: (String, Duration),
    hire_at: Duration,
    hire_spare_at: Duration,
}

pub struct Member {
    pub child: Child,
    pub stage: Stage,
    /// On a GPU, its fault domain there.
    pub domain: usize,
    pub mps_server: Option<u32>,
    /// Why it is about to die, through no fault of its own.
    pub excuse: Option<String>,
    /// It has reported a fault, and has put its own KV pages in doubt.
    pub has_doubted_kv: bool,
    failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Starting,
    Standby,
    Active,
    /// It was active and is dead, but has not finished exiting.
    Succeeded,
}

impl Member {
    /// Asks an executor to exit after its step.
    pub fn retire(&mut self, reason: &str) {
        self.excuse = Some(reason.into());
        self.child.send(&(), &[]);
    }
}

impl Post {
    pub fn new(role: Role, wants_spare: bool) -> Self {
        Self {
            role,
            wants_spare,
            is_hiring: true,
            members: Vec::new(),
            has_been_active: false,
            takeover: 0,
            deaths: VecDeque::new(),
            takeovers: VecDeque::new(),
            crashes: 0,
            last_crash: Default::default(),
            hire_at: Duration::ZERO,
            hire_spare_at: Duration::ZERO,
        }
    }

    /// From when on a new member is wanted, if one is. A spare follows only a member that has become active, so
    /// that no two can take over unknown to the keeper.
    pub fn vacancy(&self) -> Option<Duration> {
        match &self.members[..] {
            _ if !self.is_hiring => None,
            [] => Some(self.hire_at),
            [only] if self.wants_spare && only.stage == Stage::Active => Some(self.hire_at.max(self.hire_spare_at)),
            _ => None,
        }
    }

    pub fn hire(&mut self, started: io::Result<Child>, domain: usize, now: Duration) {
        match started {
            Ok(child) => self.members.push(Member {
                child,
                stage: Stage::Starting,
                domain,
                mps_server: None,
                excuse: None,
                has_doubted_kv: false,
                failure: None,
            }),
            Err(error) => {
                tracing::error!("cannot start a new {}: {error}", self.role);
                self.count_crash(error.to_string(), now);
            }
        }
    }

    /// Lets the members go on, but replaces none.
    pub fn stop_hiring(&mut self) {
        self.is_hiring = false;
    }

    pub fn handle_report(&mut self, pid: u32, report: &Report) {
        let Some(index) = self.members.iter().position(|member| member.child.pid() == pid) else { return };
        match *report {
            Report::Standby => self.members[index].stage = Stage::Standby,
            Report::Active { since, ready, takeover } => {
                for member in self.members.iter_mut().filter(|member| member.stage == Stage::Active) {
                    member.stage = Stage::Succeeded;
                }
                self.members[index].stage = Stage::Active;
                self.takeovers.extend(self.has_been_active.then_some((since, ready)));
                (self.has_been_active, self.takeover) = (true, takeover);
            }
            Report::Failed(ref message) => self.members[index].failure = Some(message.clone()),
            _ => {}
        }
    }

    pub fn handle_exit(&mut self, pid: u32, now: Duration) {
        let Some(index) = self.members.iter().position(|member| member.child.pid() == pid) else { return };
        let Member { child, stage, excuse, failure, .. } = self.members.remove(index);
        let death = child.reap();
        if !self.is_hiring {
            return;
        }
        let is_crash = death.own_making && excuse.is_none();
        let cause = excuse.or(failure).unwrap_or(death.cause);
        let was_active = matches!(stage, Stage::Active | Stage::Succeeded);
        tracing::warn!(
            pid,
            "the {} ended: {cause}",
            if was_active || self.members.is_empty() { self.role } else { Role::Standby }
        );
        if was_active {
            self.deaths.push_back((cause.clone(), now));
            self.hire_spare_at = now + SPARE_DELAY;
        }
        if is_crash {
            self.count_crash(cause, now);
        }
    }

    pub fn count_crash(&mut self, cause: String, now: Duration) {
        self.crashes = if now - self.last_crash.1 > CRASH_MEMORY { 1 } else { self.crashes + 1 };
        self.last_crash = (cause, now);
        if let Some(excess) = self.crashes.checked_sub(CRASHES_TOLERATED + 1) {
            self.hire_at = now + DELAY_MAX.min(DELAY_FIRST * (1 << excess.min(16)));
        }
    }

    /// The cause and the pause of a recovery that is complete.
    pub fn poll_recovery(&mut self) -> Option<(String, Duration)> {
        let (since, ready) = self.takeovers.pop_front_if(|_| !self.deaths.is_empty())?;
        let (cause, noticed) = self.deaths.pop_front()?;
        Some((cause, ready.saturating_sub(since.min(noticed))))
    }

    /// The active member's takeover, once the processes before it have all exited.
    pub fn sole_takeover(&self) -> Option<u64> {
        let has = |stage| self.members.iter().any(|member| member.stage == stage);
        (has(Stage::Active) && !has(Stage::Succeeded)).then_some(self.takeover)
    }

    /// Whether the job is being done, or will be within moments.
    pub fn is_covered(&self) -> bool {
        self.processes().any(|(role, _)| role == self.role) || self.has_been_active && self.crash_loop().is_none()
    }

    pub fn is_complete(&self) -> bool {
        self.has_been_active && self.processes().count() == 1 + usize::from(self.wants_spare)
    }

    /// The last cause, if members keep crashing.
    pub fn crash_loop(&self) -> Option<&str> {
        (self.crashes > CRASHES_TOLERATED).then_some(&self.last_crash.0)
    }

    pub fn children(&mut self) -> impl Iterator<Item = &mut Child> {
        self.members.iter_mut().map(|member| &mut member.child)
    }

    /// Those that work, or are ready to.
    pub fn processes(&self) -> impl Iterator<Item = (Role, &Member)> {
        self.members.iter().filter_map(|member| match member.stage {
            Stage::Active => Some((self.role, member)),
            Stage::Standby => Some((Role::Standby, member)),
            Stage::Starting | Stage::Succeeded => None,
        })
    }
}
