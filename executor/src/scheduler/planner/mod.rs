//! Plans one step. The tenant that has been served least gets the next decode or prefill chunk, until the step is full.

mod decode;
mod low_priority;
mod preemption;
mod prefill;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::fair_share::{DECODE_TOKEN_COST, PREFILL_TOKEN_COST};
use super::headroom::{Headroom, QUIET_STEPS_KEPT};
use super::{Plan, ScheduledSequence, Scheduler};
use crate::sequence::Sequence;

pub struct Planner<'a> {
    scheduler: &'a mut Scheduler,
    plan: Plan,
    /// It plans the sequences of one priority, and the fields below count only those.
    is_low_priority: bool,
    /// Each tenant's queue, by its fair-share account.
    queues: BTreeMap<usize, Queue>,
    total_weight: f64,
    running: usize,
    prefill_budget: usize,
    /// While a request waits for pages, another tenant may overtake it only if that tenant has nothing running, or
    /// would hold at most this many pages for each unit of its weight.
    overtake_pages_max: f64,
    /// The headroom has kept some work out of this step.
    has_held_back: bool,
    /// It plans under a running step, and leaves the sequences and the pool as they are.
    is_tentative: bool,
    /// The sequences that may need pages for a tentative plan.
    takers: Vec<usize>,
    /// A tentative plan has come to an admission.
    has_given_up: bool,
}

/// A tenant with few and short requests, for whose sake others have been held back.
#[derive(Clone, Copy)]
pub struct RecentQuiet {
    account: usize,
    pub until_step: u64,
}

/// What a tenant asks of one step.
#[derive(Clone, Copy)]
struct TenantDemand {
    account: usize,
    /// By how much it would raise its counter.
    service: f64,
    is_quiet: bool,
}

/// One tenant's sequences, as indices.
#[derive(Default)]
struct Queue {
    /// Those that have waited longest come first.
    decodes: VecDeque<usize>,
    /// Sequences with tokens to prefill, admitted or not, in order of arrival.
    prefills: VecDeque<usize>,
    /// All that hold pages, in order of arrival.
    running: Vec<usize>,
    /// What those claim. A page counts once for each of its holders.
    pages: usize,
    takes_part: bool,
    /// One of its requests stays in the queue, and so do those behind it.
    is_blocked: bool,
    has_work: bool,
}

impl<'a> Planner<'a> {
    pub fn plan(scheduler: &'a mut Scheduler, takes_part: impl Fn(usize, &Sequence) -> bool) -> Plan {
        Self::new(scheduler, false, &takes_part).run(&takes_part).plan
    }

    /// For when no sequence is a suspect. Also returns the sequences that may need pages.
    pub fn plan_tentatively(scheduler: &'a mut Scheduler) -> Option<(Plan, Vec<usize>)> {
        let takes_part = |_: usize, sequence: &Sequence| !sequence.awaits_matcher();
        let planner = Self { is_tentative: true, ..Self::new(scheduler, false, takes_part) }.run(takes_part);
        (!planner.has_given_up).then_some((planner.plan, planner.takers))
    }

    fn new(scheduler: &'a mut Scheduler, is_low_priority: bool, takes_part: impl Fn(usize, &Sequence) -> bool) -> Self {
        let queues = queues(scheduler, is_low_priority, takes_part);
        let is_shared = queues.len() > 1 || queues.values().any(|queue| !queue.decodes.is_empty());
        let divisor = if is_shared { scheduler.tuning.shared_chunk_divisor } else { 1 };
        Self {
            plan: Plan::default(),
            is_low_priority,
            total_weight: scheduler.shares.weight_of(is_low_priority),
            running: queues.values().map(|queue| queue.running.len()).sum(),
            queues,
            prefill_budget: scheduler.prefill_chunk.div_ceil(divisor),
            overtake_pages_max: f64::INFINITY,
            has_held_back: false,
            is_tentative: false,
            takers: Vec::new(),
            has_given_up: false,
            scheduler,
        }
    }

    fn run(mut self, takes_part: impl Fn(usize, &Sequence) -> bool) -> Self {
        let least = self.least_demand();
        self.plan.headroom = self.headroom(least);
        self.fill();
        if let Some(TenantDemand { account, .. }) = least.filter(|least| least.is_quiet && self.has_held_back) {
            let until_step = self.scheduler.steps + QUIET_STEPS_KEPT;
            self.scheduler.recent_quiet = Some(RecentQuiet { account, until_step });
        }
        self.add_low_priority(takes_part)
    }

    fn fill(&mut self) {
        let pace = self.pace();
        let takers = self.queues.iter().filter(|(_, queue)| queue.takes_part);
        let mut turns: BinaryHeap<_> = takers.map(|(&account, _)| self.turn(account)).collect();
        while let Some(Reverse((.., account))) = turns.pop()
            && self.plan.outputs() < self.scheduler.running_max
        {
            let served = self.scheduler.shares[account].served;
            let is_ahead = pace.is_some_and(|(setter, reach)| setter != account && served >= reach);
            // Even so it gets one row, so that a lone stream does not stand still.
            if !(is_ahead && self.queues[&account].has_work)
                && self.serve(account, if is_ahead { 1 } else { usize::MAX })
            {
                turns.push(self.turn(account));
            }
        }
        for (&account, queue) in self.queues.iter().filter(|(_, queue)| queue.takes_part) {
            self.scheduler.shares[account].is_backlogged =
                queue.is_blocked || !queue.decodes.is_empty() || !queue.prefills.is_empty();
        }
        self.plan.work.sort_by_key(|work| (work.tokens > 1, work.sequence));
    }

    /// The bits of a number that is not negative sort as it does. In a tie, the quieter tenant goes first.
    fn turn(&self, account: usize) -> Reverse<(u64, usize, usize)> {
        let share = &self.scheduler.shares[account];
        Reverse((share.served.to_bits(), share.sequences, account))
    }

    /// Among the tenants that could saturate the device alone, finds the one whose counter would be lowest after this
    /// step, and that value. More rows would slow that tenant down, so a tenant whose counter is higher gets none.
    fn pace(&self) -> Option<(usize, f64)> {
        let reach = |(&account, queue): (&usize, &Queue)| {
            let prefills = queue.prefills.iter().map(|&index| &self.scheduler.sequences[index]);
            let prefill_tokens: usize = prefills.filter(|prefill| prefill.is_running()).map(Sequence::uncached).sum();
            let (decodes, prefill_tokens) = (queue.decodes.len(), prefill_tokens.min(self.prefill_budget));
            let cost = decodes as f64 * DECODE_TOKEN_COST + prefill_tokens as f64 * PREFILL_TOKEN_COST;
            let share = &self.scheduler.shares[account];
            let saturates = decodes + prefill_tokens >= self.scheduler.tuning.saturating_rows;
            saturates.then_some((account, share.served + cost / share.weight))
        };
        self.queues.iter().filter_map(reach).min_by(|left, right| left.1.total_cmp(&right.1))
    }

    fn least_demand(&self) -> Option<TenantDemand> {
        let demand = |(&account, queue): (&usize, &Queue)| {
            let share = &self.scheduler.shares[account];
            let prefill_tokens: usize = queue.prefills.iter().map(|&at| self.scheduler.sequences[at].uncached()).sum();
            let cost = queue.decodes.len() as f64 * DECODE_TOKEN_COST
                + prefill_tokens.min(self.prefill_budget) as f64 * PREFILL_TOKEN_COST;
            let is_quiet =
                share.sequences < self.scheduler.tuning.saturating_rows && prefill_tokens <= self.prefill_budget;
            // Short steps are of no use to one that only waits for pages.
            let can_run = queue.takes_part && !(queue.running.is_empty() && share.is_backlogged);
            can_run.then_some(TenantDemand { account, service: cost / share.weight, is_quiet })
        };
        self.queues.iter().filter_map(demand).min_by(|left, right| left.service.total_cmp(&right.service))
    }

    fn headroom(&self, least: Option<TenantDemand>) -> Option<Headroom> {
        let (shares, least) = (&self.scheduler.shares, least?);
        let absent =
            self.scheduler.recent_quiet.filter(|quiet| !least.is_quiet && shares[quiet.account].sequences == 0);
        let (quietest, service) = absent.map_or((least.account, least.service), |RecentQuiet { account, .. }| {
            (account, DECODE_TOKEN_COST / shares[account].weight)
        });
        let others = self.queues.iter().filter(|&(&account, queue)| account != quietest && queue.takes_part);
        let weight: f64 = others.map(|(&account, _)| shares[account].weight).sum();
        (weight > 0.0).then(|| Headroom::new(quietest, service * weight, self.scheduler.tuning.row_costs))
    }

    /// How many of a sequence's tokens the headroom allows. A tenant's first row always fits, or at low priority the
    /// step's.
    fn room_for(&mut self, index: usize, token_cost: f64) -> usize {
        let sequence = &self.scheduler.sequences[index];
        let is_first =
            if self.is_low_priority { self.plan.work.is_empty() } else { !self.queues[&sequence.account].has_work };
        let room = self.plan.room_for(sequence, token_cost).max(usize::from(is_first));
        self.has_held_back |= room < sequence.uncached().min(self.prefill_budget.max(1));
        room
    }

    /// Schedules the tenant's next decode, or else its next prefill. Returns whether it may have more to do.
    fn serve(&mut self, account: usize, rows_max: usize) -> bool {
        if let Some(index) = self.next_decode(account) {
            if self.room_for(index, DECODE_TOKEN_COST) == 0 {
                return false;
            }
            self.queue(account).decodes.pop_front();
            self.decode(index);
            return true;
        }
        self.prefill(account, rows_max)
    }

    fn assign(&mut self, work: ScheduledSequence, token_cost: f64) {
        if self.is_tentative {
            // Whether it will have a spare state slot shows only once the running step has ended.
            let has_state = self.scheduler.sequences[work.sequence].paging.state_pages > 0;
            self.takers.extend((has_state || self.scheduler.pages_missing(work.sequence) > 0).then_some(work.sequence));
        } else {
            self.scheduler.take_missing_pages(work.sequence);
            self.scheduler.sequences[work.sequence].last_step = self.scheduler.steps;
        }
        let sequence @ &Sequence { account, .. } = &self.scheduler.sequences[work.sequence];
        self.plan.use_room(sequence, work.tokens, token_cost.max(PREFILL_TOKEN_COST));
        let share = &mut self.scheduler.shares[account];
        share.served += work.tokens as f64 * token_cost / share.weight;
        self.plan.work.push(work);
        self.queue(account).has_work = true;
    }

    /// Call it before an admission, which must not happen if it returns true.
    fn give_up_if_tentative(&mut self) -> bool {
        self.has_given_up = self.is_tentative;
        self.has_given_up
    }

    fn queue(&mut self, account: usize) -> &mut Queue {
        self.queues.get_mut(&account).expect("every sequence's account has one")
    }
}

fn queues(
    scheduler: &Scheduler,
    is_low_priority: bool,
    takes_part: impl Fn(usize, &Sequence) -> bool,
) -> BTreeMap<usize, Queue> {
    let (sequences, mut queues) = (&scheduler.sequences, BTreeMap::<_, Queue>::new());
    for (index, sequence) in sequences.iter().enumerate().filter(|(_, each)| each.is_low_priority() == is_low_priority)
    {
        let queue = queues.entry(sequence.account).or_default();
        if sequence.is_running() {
            queue.running.push(index);
            queue.pages += scheduler.claim(sequence, sequence.full_runs());
        }
        match (takes_part(index, sequence), sequence.is_running()) {
            // It keeps its place in the queue.
            (false, is_running) => queue.is_blocked |= !is_running,
            (true, false) if queue.is_blocked => {}
            (true, true) if sequence.uncached() == 1 => queue.decodes.push_back(index),
            (true, _) => queue.prefills.push_back(index),
        }
    }
    for queue in queues.values_mut() {
        queue.decodes.make_contiguous().sort_by_key(|&index| sequences[index].last_step);
        (queue.takes_part, queue.is_blocked) = (!queue.decodes.is_empty() || !queue.prefills.is_empty(), false);
    }
    queues
}
