//! An encoder's step loop. A text is computed whole in one step, so no KV page outlasts a step.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use standfast_control::{Pooling, Verdict, WEIGHTS};
use standfast_device::{Batch, Capacity, Device, DeviceError, PAGE_TOKENS, Span};
use standfast_journal::{Damaged, EndReason, Heartbeat, INPUTS_MAX, Journal, Progress, RequestNumber, SlotRef, Writer};

use super::request_check::check_request;
use crate::runtime::interruption;
use crate::scheduler::{FairShare, PREFILL_TOKEN_COST, QUIET_STEPS_KEPT};

pub struct Encoder {
    pub device: Box<dyn Device>,
    pub capacity: Capacity,
    pub vocabulary: usize,
    pub row_width: usize,
    pub pooling: Pooling,
    /// The rows that other tenants may always add to a quiet tenant's step.
    pub cheap_rows: usize,
}

pub struct EmbeddingEngine<'a, F> {
    journal: &'a Journal,
    heartbeat: &'a Heartbeat,
    writer: Writer<'a>,
    encoder: Encoder,
    requests: BTreeMap<RequestNumber, EmbeddingRequest>,
    shares: FairShare,
    /// The last tenant with little to do beside others, and for how many more steps that counts.
    recent_quiet: Option<(TenantDemand, u64)>,
    /// For how many more steps low-priority work keeps to the cheap rows.
    short_steps: u64,
    announce: F,
}

/// What a tenant asks of one step.
#[derive(Clone, Copy)]
struct TenantDemand {
    account: usize,
    rows_per_weight: f64,
    /// Its requests would not fill a step.
    is_quiet: bool,
}

struct EmbeddingRequest {
    slot_ref: SlotRef,
    account: usize,
    inputs: Vec<Vec<u32>>,
    done: usize,
    is_suspect: bool,
    is_low_priority: bool,
}

/// For each request in a step, how many of its next inputs are computed.
type Plan = BTreeMap<RequestNumber, usize>;

impl<'a, F: Fn()> EmbeddingEngine<'a, F> {
    /// As [`crate::engine::Engine::take_over`].
    pub fn take_over(journal: &'a Journal, heartbeat: &'a Heartbeat, encoder: Encoder, announce: F) -> Self {
        let writer = Writer::take_over(journal);
        announce();
        Self {
            journal,
            heartbeat,
            writer,
            encoder,
            requests: BTreeMap::new(),
            shares: FairShare::default(),
            recent_quiet: None,
            short_steps: 0,
            announce,
        }
    }

    pub fn takeover(&self) -> u64 {
        self.writer.takeover
    }

    /// As [`crate::engine::Engine::step`].
    pub fn step(&mut self, wait_for_slice: impl FnOnce(f64)) -> Result<bool> {
        self.heartbeat.beat();
        // A dead executor's last step may still write to any page.
        if self.encoder.device.in_flight_work().is_some() && !self.writer.predecessors_have_ended() {
            return Ok(false);
        }
        let known = self.journal.last_normal_request();
        self.read_journal();
        self.commit()?;
        let plan = self.plan();
        if plan.is_empty() {
            return Ok(false);
        }
        let may_abandon = plan.keys().all(|request_number| self.requests[request_number].is_low_priority);
        let outcome = interruption::attempt(may_abandon.then_some(known), || {
            wait_for_slice(self.shares.total_weight());
            self.run(&plan)
        });
        match outcome {
            None => {}
            Some(Ok(rows)) => self.apply(&plan, &rows),
            Some(Err(error @ DeviceError::KvMemory(_))) => {
                tracing::error!("{error}");
                plan.keys().for_each(|&request_number| self.end(request_number, EndReason::Failed));
            }
            Some(Err(error)) => return Err(error.into()),
        }
        self.commit()?;
        (0..plan.len()).for_each(|entry| self.heartbeat.finish(entry));
        self.heartbeat.mark_progress();
        Ok(true)
    }

    fn read_journal(&mut self) {
        for slot in (0..self.journal.dims().slots).filter(|&slot| self.journal.is_live(slot)) {
            let slot_ref = self.journal.slot_ref(slot);
            if !self.requests.contains_key(&slot_ref.request_number) {
                match self.restore(slot_ref) {
                    Ok(request) => _ = self.requests.insert(slot_ref.request_number, request),
                    Err(error) => {
                        tracing::error!(slot_ref.slot, "{error}");
                        self.writer.stage(slot_ref, Progress { end: Some(EndReason::Failed), ..Progress::default() });
                    }
                }
                self.heartbeat.beat();
            }
        }
        let mut ended = Vec::new();
        for (&request_number, request) in &mut self.requests {
            match check_request(self.journal, request.slot_ref, request.progress()) {
                Ok(verdict) => request.is_suspect = verdict == Verdict::Suspect,
                Err(end) => ended.push((request_number, end)),
            }
        }
        ended.into_iter().for_each(|(request_number, end)| self.end(request_number, end));
    }

    fn restore(&mut self, slot_ref: SlotRef) -> Result<EmbeddingRequest, Damaged> {
        let (request, done) =
            (self.journal.request(slot_ref.slot)?, self.journal.progress(slot_ref.slot).unwrap_or_default().generated);
        let tokens = self.journal.tokens(slot_ref.slot, 0..self.journal.prompt_len(slot_ref.slot))?;
        let mut rest = &tokens[..];
        let input = |&len: &usize| {
            let fits = (1..=self.encoder.capacity.context).contains(&len);
            rest.split_off(..len).filter(|_| fits).map(<[_]>::to_vec)
        };
        let inputs: Vec<_> = request.inputs.iter().map(input).collect::<Option<_>>().ok_or(Damaged)?;
        let is_valid = (done + 1..=INPUTS_MAX).contains(&inputs.len())
            && WEIGHTS.contains(&request.weight)
            && tokens.iter().all(|&token| (token as usize) < self.encoder.vocabulary);
        if !is_valid {
            return Err(Damaged);
        }
        let account = self.shares.join(&request, self.journal.served(slot_ref));
        Ok(EmbeddingRequest {
            slot_ref,
            account,
            inputs,
            done,
            is_suspect: false,
            is_low_priority: request.is_low_priority,
        })
    }

    /// The tenant that has been served least gets the next input, until one does not fit. A request that is suspected
    /// of a crash runs alone. Those of low priority run only when there is no other.
    fn plan(&mut self) -> Plan {
        if let Some(suspect) = self.requests.values().find(|request| request.is_suspect) {
            return Plan::from([(suspect.slot_ref.request_number, 1)]);
        }
        self.shares.lift();
        let (mut plan, mut rows, mut pages) = (Plan::new(), 0, 0);
        let planned = |plan: &Plan, request: &EmbeddingRequest| {
            request.done + plan.get(&request.slot_ref.request_number).unwrap_or(&0)
        };
        let is_low_priority = self.requests.values().all(|request| request.is_low_priority);
        self.short_steps = if is_low_priority { self.short_steps.saturating_sub(1) } else { QUIET_STEPS_KEPT };
        let (quietest, mut headroom) = match is_low_priority {
            true => (None, (self.short_steps > 0).then_some(self.encoder.cheap_rows as f64)),
            false => self.headroom().unzip(),
        };
        for _ in 0..self.encoder.capacity.sequences {
            let has_room = |request: &&EmbeddingRequest| {
                request.is_low_priority == is_low_priority
                    && (quietest == Some(request.account) || headroom.is_none_or(|rows| rows > 0.0))
            };
            let open = self
                .requests
                .values()
                .filter(|request| planned(&plan, request) < request.inputs.len())
                .filter(has_room);
            let Some(request) = open.min_by_key(|request| self.shares[request.account].served.to_bits()) else { break };
            let len = request.inputs[planned(&plan, request)].len();
            (rows, pages) = (rows + len, pages + len.div_ceil(PAGE_TOKENS));
            if rows > self.encoder.capacity.rows || pages > self.journal.dims().pages {
                break;
            }
            *plan.entry(request.slot_ref.request_number).or_default() += 1;
            headroom = headroom.map(|rows| if quietest == Some(request.account) { rows } else { rows - len as f64 });
            let share = &mut self.shares[request.account];
            share.served += len as f64 * PREFILL_TOKEN_COST / share.weight;
            self.writer.note_served(request.slot_ref, share.served);
        }
        self.requests.values().for_each(|request| self.shares[request.account].is_backlogged = false);
        for request in self.requests.values() {
            self.shares[request.account].is_backlogged |= planned(&plan, request) < request.inputs.len();
        }
        plan
    }

    /// The quietest tenant, and the rows that the others may add to its step, by the rule of a decoder's steps.
    fn headroom(&mut self) -> Option<(usize, f64)> {
        let (capacity, mut wanted) = (&self.encoder.capacity, BTreeMap::<_, (usize, usize)>::new());
        for request in self.requests.values().filter(|request| !request.is_low_priority) {
            let (inputs, rows) = wanted.entry(request.account).or_default();
            let next = request.inputs[request.done..].iter().take(capacity.sequences - *inputs);
            (*inputs, *rows) = (*inputs + next.len(), *rows + next.map(Vec::len).sum::<usize>());
        }
        let demands = wanted.iter().map(|(&account, &(inputs, rows))| TenantDemand {
            account,
            rows_per_weight: rows.min(capacity.rows) as f64 / self.shares[account].weight,
            is_quiet: inputs < capacity.sequences && rows < capacity.rows,
        });
        let least = demands.min_by(|left, right| left.rows_per_weight.total_cmp(&right.rows_per_weight));
        self.recent_quiet = match least {
            None => None,
            Some(least) if least.is_quiet && wanted.len() > 1 => Some((least, QUIET_STEPS_KEPT)),
            Some(_) => self.recent_quiet.and_then(|(quiet, steps)| Some((quiet, steps.checked_sub(1)?))),
        };
        let absent = self.recent_quiet.map(|(quiet, _)| quiet).filter(|quiet| !wanted.contains_key(&quiet.account));
        let quietest = least.filter(|least| least.is_quiet).or(absent).or(least)?;
        let others = wanted.keys().filter(|&&account| account != quietest.account);
        let weight: f64 = others.map(|&account| self.shares[account].weight).sum();
        Some((quietest.account, (quietest.rows_per_weight * weight).max(self.encoder.cheap_rows as f64)))
    }

    fn run(&mut self, plan: &Plan) -> Result<Vec<f32>, DeviceError> {
        let pages = Vec::from_iter((0..self.journal.dims().pages as u32).take(self.encoder.capacity.rows));
        let (mut batch, mut free) = (Batch::default(), &pages[..]);
        for (entry, (request_number, &count)) in plan.iter().enumerate() {
            let request = &self.requests[request_number];
            self.heartbeat.begin(entry, self.journal.task(request.slot_ref.slot, request.progress(), 0));
            for tokens in &request.inputs[request.done..][..count] {
                let pages = free.split_off(..tokens.len().div_ceil(PAGE_TOKENS)).expect("the plan has counted them");
                batch.spans.push(Span { tokens, start: 0, pages, ..Span::default() });
            }
        }
        self.journal.counters().steps.fetch_add(1, Relaxed);
        self.journal.counters().rows.fetch_add(batch.rows() as u64, Relaxed);
        self.encoder.device.encode(&batch)
    }

    fn apply(&mut self, plan: &Plan, mut rows: &[f32]) {
        let (width, vector_len) = (self.encoder.row_width, self.journal.dims().vector_len);
        for (&request_number, &count) in plan {
            let (request, mut is_finite) = (self.requests.get_mut(&request_number).expect("it is in the plan"), true);
            for _ in 0..count {
                let own =
                    rows.split_off(..request.inputs[request.done].len() * width).expect("a device answers each row");
                let vector = pool(own, width, self.encoder.pooling);
                is_finite &= vector.iter().all(|value| value.is_finite());
                self.writer.append_vector(request.slot_ref.slot, request.done, &vector[..vector_len]);
                request.done += 1;
            }
            match (is_finite, request.done == request.inputs.len()) {
                (false, _) => self.end(request_number, EndReason::Failed),
                (true, true) => self.end(request_number, EndReason::Stop),
                (true, false) => self.writer.stage(request.slot_ref, request.progress()),
            }
        }
    }

    fn end(&mut self, request_number: RequestNumber, end: EndReason) {
        let request = self.requests.remove(&request_number).expect("a request ends once");
        self.shares.leave(request.account);
        self.writer.stage(request.slot_ref, Progress { end: Some(end), ..request.progress() });
    }

    fn commit(&mut self) -> Result<()> {
        let running = self.requests.values().filter(|request| request.done > 0).count();
        self.journal.counters().running.store(running as u64, Relaxed);
        self.journal.counters().waiting.store((self.requests.len() - running) as u64, Relaxed);
        if self.writer.commit()? {
            (self.announce)();
        }
        Ok(())
    }
}

impl EmbeddingRequest {
    fn progress(&self) -> Progress {
        Progress { generated: self.done, ..Progress::default() }
    }
}

fn pool(rows: &[f32], width: usize, Pooling { first_row_only, normalizes }: Pooling) -> Vec<f32> {
    let (count, mut sums) = (if first_row_only { 1 } else { rows.len() / width }, vec![0.0; width]);
    for row in rows.chunks(width).take(count) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    let length = || sums.iter().map(|sum| sum * sum).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    let divisor = if normalizes { length() } else { count as f32 };
    sums.into_iter().map(|sum| sum / divisor).collect()
}
