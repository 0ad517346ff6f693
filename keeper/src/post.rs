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

/// A job that must always be done by one process, and the spares that wait to take it over.
///
/// Times are readings of the monotonic clock.
pub struct Post {
    role: Role,
    headcount: usize,
    members: Vec<Member>,
    has_been_active: bool,
    /// A takeover is often reported before the death that caused it, so each waits here for the other.
    deaths: VecDeque<(String, Duration)>,
    takeovers: VecDeque<(Duration, Duration)>,
    crashes: u32,
    last_crash: Duration,
    hire_at: Duration,
    hire_spare_at: Duration,
}

struct Member {
    child: Child,
    stage: Stage,
    failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Standby,
    Active,
    /// It was active and is dead, but has not finished exiting.
    Succeeded,
}

impl Post {
    pub fn new(role: Role, headcount: usize) -> Self {
        Self {
            role,
            headcount,
            members: Vec::new(),
            has_been_active: false,
            deaths: VecDeque::new(),
            takeovers: VecDeque::new(),
            crashes: 0,
            last_crash: Duration::ZERO,
            hire_at: Duration::ZERO,
            hire_spare_at: Duration::ZERO,
        }
    }

    /// Starts processes for the empty places, if it is time to. Returns when to call again, if some stay empty.
    pub fn fill(&mut self, now: Duration, mut start: impl FnMut() -> io::Result<Child>) -> Option<Duration> {
        while self.members.len() < self.headcount && now >= self.next_hire() {
            match start() {
                Ok(child) => self.members.push(Member { child, stage: Stage::Starting, failure: None }),
                Err(error) => {
                    tracing::error!("cannot start a new {}: {error}", self.role);
                    self.count_crash(now);
                }
            }
        }
        (self.members.len() < self.headcount).then_some(self.next_hire())
    }

    /// Lets the members go on, but replaces none.
    pub fn stop_hiring(&mut self) {
        self.headcount = 0;
    }

    pub fn handle_report(&mut self, pid: u32, report: &Report) {
        let Some(index) = self.members.iter().position(|member| member.child.pid() == pid) else { return };
        match *report {
            Report::Standby => self.members[index].stage = Stage::Standby,
            Report::Active { since, ready } => {
                for member in self.members.iter_mut().filter(|member| member.stage == Stage::Active) {
                    member.stage = Stage::Succeeded;
                }
                self.members[index].stage = Stage::Active;
                self.takeovers.extend(self.has_been_active.then_some((since, ready)));
                self.has_been_active = true;
            }
            Report::Failed(ref message) => self.members[index].failure = Some(message.clone()),
            Report::Loaded(_) | Report::Serving => {}
        }
    }

    pub fn handle_exit(&mut self, pid: u32, now: Duration) {
        let Some(index) = self.members.iter().position(|member| member.child.pid() == pid) else { return };
        let Member { child, stage, failure } = self.members.remove(index);
        let death = child.reap();
        if self.headcount == 0 {
            return;
        }
        let cause = failure.unwrap_or(death.cause);
        let was_active = matches!(stage, Stage::Active | Stage::Succeeded);
        tracing::warn!(
            pid,
            "the {} died: {cause}",
            if was_active || self.headcount == 1 { self.role } else { Role::Standby }
        );
        if was_active {
            self.deaths.push_back((cause, now));
            self.hire_spare_at = now + SPARE_DELAY;
        }
        if death.own_making {
            self.count_crash(now);
        }
    }

    /// The cause and the pause of a recovery that is complete.
    pub fn poll_recovery(&mut self) -> Option<(String, Duration)> {
        let (since, ready) = self.takeovers.pop_front_if(|_| !self.deaths.is_empty())?;
        let (cause, noticed) = self.deaths.pop_front()?;
        Some((cause, ready.saturating_sub(since.min(noticed))))
    }

    /// Whether the job is being done, or will be within moments.
    pub fn is_covered(&self) -> bool {
        self.processes().any(|(role, _)| role == self.role) || self.has_been_active && !self.is_backing_off()
    }

    /// Whether waiting longer for its first full staff would be pointless.
    pub fn has_started(&self) -> bool {
        self.has_been_active && self.processes().count() == self.headcount || self.is_backing_off()
    }

    pub fn is_backing_off(&self) -> bool {
        self.crashes > CRASHES_TOLERATED
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn children(&mut self) -> impl Iterator<Item = &mut Child> {
        self.members.iter_mut().map(|member| &mut member.child)
    }

    /// Those that work, or are ready to.
    pub fn processes(&self) -> impl Iterator<Item = (Role, u32)> {
        self.members.iter().filter_map(|member| match member.stage {
            Stage::Active => Some((self.role, member.child.pid())),
            Stage::Standby => Some((Role::Standby, member.child.pid())),
            Stage::Starting | Stage::Succeeded => None,
        })
    }

    fn next_hire(&self) -> Duration {
        if self.members.is_empty() { self.hire_at } else { self.hire_at.max(self.hire_spare_at) }
    }

    fn count_crash(&mut self, now: Duration) {
        self.crashes = if now - self.last_crash > CRASH_MEMORY { 1 } else { self.crashes + 1 };
        self.last_crash = now;
        if let Some(excess) = self.crashes.checked_sub(CRASHES_TOLERATED + 1) {
            self.hire_at = now + DELAY_MAX.min(DELAY_FIRST * (1 << excess.min(16)));
        }
    }
}
