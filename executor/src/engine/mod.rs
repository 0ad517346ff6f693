//! The step loop: read the journal, schedule, run the batch, commit. While a batch runs, it prepares the next.

mod batch;
pub mod checksums;
mod drafting;
mod embedding;
pub mod grammar_compiler;
mod intake;
mod metering;
mod request_check;
mod restore;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use standfast_control::{Limits, Verdict};
use standfast_device::{Batch, Device, DeviceError, Output, SampledToken};
use standfast_journal::{EndReason, Extent, Fenced, Heartbeat, HeldStates, Journal, Progress, SlotRef, Writer};

use self::checksums::PageChecker;
pub use self::embedding::{EmbeddingEngine, Encoder};
use self::grammar_compiler::Compiler;
use self::intake::Intake;
use self::metering::Bookkeeping;
pub use self::metering::MeteredDevice;
use self::request_check::check_request;
use self::restore::restore;
use crate::drafter::Drafter;
use crate::runtime::interruption;
use crate::runtime::kv_mapping::AwaitMapping;
use crate::scheduler::{KvPagePool, Plan, Published, ScheduledSequence, Scheduler, Tuning};
use crate::sequence::Sequence;

pub struct EngineConfig {
    pub vocabulary: usize,
    pub end_tokens: Vec<u32>,
    pub limits: Limits,
    pub tuning: Tuning,
    /// How many pages the prefix cache may keep for itself.
    pub idle_pages_max: usize,
    pub speculates: bool,
    /// For a device with a draft program.
    pub drafter: Option<Drafter>,
    /// It times steps for the drafter.
    pub clock: fn() -> Duration,
    pub compiler: Compiler,
    pub await_mapping: AwaitMapping,
}

pub struct Engine<'a, F> {
    journal: &'a Journal,
    heartbeat: &'a Heartbeat,
    writer: Writer<'a>,
    scheduler: Scheduler,
    device: Box<dyn Device>,
    checker: PageChecker,
    config: EngineConfig,
    intake: Intake<'a>,
    /// Too few pages are free to leave the quarantined ones, so no step runs until the previous executor's work has
    /// ended.
    is_stalled: bool,
    /// The size of the KV pool that the scheduler was last given.
    extent: Option<Extent>,
    /// Pages that the step under way has filled.
    filled: Published,
    announce: F,
    /// The last step's outputs. Masks and penalties take time to free, so that waits until the next step is running.
    spent_outputs: Vec<Output>,
    bookkeeping: Bookkeeping<'a>,
}

impl<'a, F: Fn()> Engine<'a, F> {
    /// Start-up and recovery are the same: it resumes every request that the journal shows. Earlier writers' threads
    /// must have ended. `announce` is called whenever the gateway has something new to read.
    pub fn take_over(
        journal: &'a Journal,
        heartbeat: &'a Heartbeat,
        device: Box<dyn Device>,
        config: EngineConfig,
        announce: F,
    ) -> Result<Self> {
        let dims = journal.dims();
        let writer = Writer::take_over(journal);
        let pool = KvPagePool::new(dims.pages, config.idle_pages_max, &writer.published());
        let scheduler = Scheduler::new(pool, &config.limits, config.tuning);
        // The last executor may have died between a commit and its announcement.
        announce();
        let checker = PageChecker::new(dims, &writer);
        let mut engine = Self {
            journal,
            heartbeat,
            writer,
            scheduler,
            device,
            checker,
            config,
            intake: Intake::new(journal),
            is_stalled: false,
            extent: None,
            filled: Vec::new(),
            announce,
            spent_outputs: Vec::new(),
            bookkeeping: Bookkeeping::new(journal.counters()),
        };
        let must_fence = engine.device.in_flight_work().is_some() && !engine.writer.predecessors_have_ended();
        let quarantined = must_fence.then(|| engine.writer.quarantine_exposed_pages());
        engine.read_journal();
        // A commit of its own: pages that could not be recovered must leave their page tables before those are
        // rewritten.
        engine.commit()?;
        engine.apply_invalidations()?;
        engine.apply_extent()?;
        quarantined.map_or(Ok(()), |pages| engine.leave_quarantine(&pages))?;
        Ok(engine)
    }

    pub fn takeover(&self) -> u64 {
        self.writer.takeover
    }

    /// Runs one step, and returns whether there may be more to do. Before it computes, it calls `wait_for_slice` with
    /// its tenants' weight.
    pub fn step(&mut self, wait_for_slice: impl FnOnce(f64)) -> Result<bool> {
        self.heartbeat.beat();
        if self.writer.predecessors_have_ended() {
            self.scheduler.end_quarantine();
            self.is_stalled = false;
        } else if self.is_stalled || self.writer.may_be_overwritten() {
            return Ok(false);
        }
        self.apply_invalidations()?;
        self.apply_extent()?;
        let known = self.journal.last_normal_request();
        self.read_journal();
        let mut plan = self.scheduler.schedule();
        self.scheduler.add_snapshots(&mut plan);
        let (weight, mut wait_for_slice) = (self.scheduler.total_weight(), Some(wait_for_slice));
        let mut wait_for_slice = || wait_for_slice.take().into_iter().for_each(|wait| wait(weight));
        if self.config.speculates {
            let proposals = self.run_draft_program(&plan, &mut wait_for_slice)?;
            self.scheduler.add_drafts(&mut plan, proposals.as_ref());
        }
        self.scheduler.counters().for_each(|(slot_ref, served)| self.writer.note_served(slot_ref, served));
        // Pages change hands in the journal before anything is written to them. Otherwise a crash would leave their
        // old owner with another's keys and values.
        self.stage_pages(&plan);
        self.commit()?;
        if plan.work.is_empty() {
            return Ok(!plan.preempted.is_empty());
        }
        let outcome = interruption::attempt(self.scheduler.may_abandon(&plan).then_some(known), || {
            wait_for_slice();
            let start = (self.config.clock)();
            self.run(&plan).map(|sampled| (sampled, start))
        });
        // If it has failed, the tasks stay in the heartbeat, so that the keeper can count the crash against them.
        match outcome.transpose()? {
            None => self.abandon(&plan),
            // If the KV cache was invalidated during the step, its results are dropped, and the next prefills again.
            Some(_) if self.writer.pending_invalidations().is_some() => {}
            Some((sampled, start)) => {
                self.inform_drafter(&plan, sampled.as_deref(), start)?;
                self.apply(&plan, sampled);
            }
        }
        self.commit()?;
        (0..plan.work.len()).for_each(|entry| self.heartbeat.finish(entry));
        self.heartbeat.mark_progress();
        Ok(true)
    }

    fn abandon(&mut self, plan: &Plan) {
        self.scheduler.abandon(plan);
        for sequence in plan.work.iter().map(|work| &self.scheduler.sequences()[work.sequence]) {
            self.writer.stage(sequence.slot_ref, sequence.progress());
        }
        // The time since it entered the device is not its own.
        self.bookkeeping = Bookkeeping::new(self.journal.counters());
    }

    /// Moves the sequences off the pages that a dead executor's last step may still be writing.
    fn leave_quarantine(&mut self, quarantined: &[u32]) -> Result<()> {
        let Some(copies) = self.scheduler.leave_quarantine(quarantined) else {
            self.is_stalled = true;
            return Ok(());
        };
        let pairs: Vec<_> = copies.iter().map(|(from, to)| (from.page, *to)).collect();
        let destinations: Vec<_> = pairs.iter().map(|&(_, to)| to).collect();
        let device = self.device.in_flight_work().expect("only such a device has pages in quarantine");
        self.writer.while_writing(&destinations, || device.copy_pages(&pairs))?;
        for (from, to) in copies {
            let checksum = self.writer.checksum(from.page, from.positions.end);
            self.writer.extend_checksum(to, from.positions, checksum);
        }
        // No commit is needed: an entry is as good with its old page as with the new one.
        for sequence in self.scheduler.sequences() {
            self.writer.append_pages(
                sequence.slot_ref,
                &sequence.pages,
                sequence.unfilled().start,
                sequence.full_runs(),
            );
        }
        Ok(())
    }

    /// If the KV cache has been invalidated, preempts every sequence so that it prefills again.
    fn apply_invalidations(&mut self) -> Result<(), Fenced> {
        if let Some(invalidations) = self.writer.pending_invalidations() {
            let plan = self.scheduler.preempt_all();
            self.stage_pages(&plan);
            self.commit()?;
            self.writer.ack_invalidations(invalidations);
        }
        Ok(())
    }

    /// Follows a resize of the KV pool. After a shrink, the keeper frees the memory once no page table refers to it.
    fn apply_extent(&mut self) -> Result<(), Fenced> {
        let extent = self.journal.extent();
        if self.extent.replace(extent) != Some(extent) {
            (self.config.await_mapping)(extent.serial);
            let plan = self.scheduler.resize(extent.pages);
            self.stage_pages(&plan);
            self.commit()?;
            self.writer.keep_within(extent);
        }
        Ok(())
    }

    fn read_journal(&mut self) {
        for (slot, read_ahead) in self.intake.take() {
            self.add_request(self.journal.slot_ref(slot), self.journal.progress(slot), read_ahead);
        }
        for index in (0..self.scheduler.sequences().len()).rev() {
            let sequence = self.scheduler.sequence_mut(index);
            let (slot_ref, progress) = (sequence.slot_ref, sequence.progress());
            if sequence.poll_matcher().is_err() {
                self.end(slot_ref, progress, EndReason::Failed);
            } else if let Some(verdict) = self.check_request(slot_ref, progress) {
                self.scheduler.sequence_mut(index).is_suspect = verdict == Verdict::Suspect;
            }
        }
    }

    /// Ends a request that is closed or keeps crashing executors. Otherwise returns whether it is suspected of a crash.
    fn check_request(&mut self, slot_ref: SlotRef, progress: Progress) -> Option<Verdict> {
        check_request(self.journal, slot_ref, progress).map_err(|end| self.end(slot_ref, progress, end)).ok()
    }

    fn add_request(&mut self, slot_ref: SlotRef, recorded: Option<Progress>, read_ahead: Option<Sequence>) {
        let progress = recorded.unwrap_or_default();
        if self.check_request(slot_ref, progress).is_none() {
            return;
        }
        self.heartbeat.begin(0, self.journal.task(slot_ref.slot, progress, 0));
        let read_ahead = read_ahead.filter(|sequence| sequence.slot_ref == slot_ref && recorded.is_none());
        match read_ahead.map_or_else(|| restore(self.journal, &self.writer, &self.config, slot_ref, progress), Ok) {
            Ok(mut sequence) => {
                sequence.reused = recorded.map(|progress| progress.reused);
                self.add_sequence(sequence, progress);
            }
            Err(error) => {
                tracing::error!(slot_ref.slot, "{error}");
                self.end(slot_ref, Progress::default(), EndReason::Failed);
            }
        }
        self.heartbeat.finish(0);
        self.heartbeat.beat();
    }

    fn add_sequence(&mut self, sequence: Sequence, recorded: Progress) {
        let slot_ref = sequence.slot_ref;
        let kept = self.scheduler.add(sequence, self.journal.served(slot_ref)).progress();
        if kept != recorded {
            self.writer.stage(slot_ref, kept);
        }
    }

    fn stage_pages(&mut self, plan: &Plan) {
        let sequences = self.scheduler.sequences();
        for sequence in plan.preempted.iter().map(|&index| &sequences[index]) {
            self.writer.stage(sequence.slot_ref, sequence.progress());
        }
        for work in &plan.work {
            let sequence = self.scheduler.sequence_mut(work.sequence);
            let (slot_ref, current) = (sequence.slot_ref, sequence.states.held().current());
            let has_new_states = sequence.states.record_new(|state, pages| {
                self.writer.append_state(slot_ref, state, pages, current == Some(state));
            });
            if has_new_states || sequence.pages.len() > work.pages_before {
                self.writer.append_pages(slot_ref, &sequence.pages, work.pages_before, sequence.full_runs());
                self.writer.stage(slot_ref, sequence.progress());
            }
        }
        self.journal.counters().preemptions.fetch_add(plan.preempted.len() as u64, Relaxed);
    }

    /// One result for each scored token, each last token and each draft token. `None` if the device had no memory for
    /// the batch.
    fn run(&mut self, plan: &Plan) -> Result<Option<Vec<Option<SampledToken>>>, DeviceError> {
        self.begin_tasks(plan);
        let tokens = batch::tokens(&self.scheduler, plan);
        self.journal.counters().steps.fetch_add(1, Relaxed);
        self.journal.counters().rows.fetch_add(tokens.len() as u64, Relaxed);

        let outcome = self.launch(plan, &tokens).and_then(|outputs| {
            self.prepare_next_step(plan)?;
            self.wait(plan, &tokens, outputs)
        });
        match outcome {
            Err(error @ DeviceError::KvMemory(_)) => {
                tracing::error!("{error}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn begin_tasks(&self, plan: &Plan) {
        for (entry, work) in plan.work.iter().enumerate() {
            let sequence = &self.scheduler.sequences()[work.sequence];
            let task = self.journal.task(sequence.slot_ref.slot, sequence.progress(), sequence.cached + work.tokens);
            self.heartbeat.begin(entry, task);
        }
    }

    fn launch(&mut self, plan: &Plan, tokens: &[u32]) -> Result<Vec<Output>, DeviceError> {
        let launches_first = batch::has_slow_sampling(&self.scheduler, plan);
        if launches_first {
            let outputs = batch::placeholders(&self.scheduler, plan);
            let batch = Batch { spans: batch::spans(&self.scheduler, plan, tokens), outputs };
            self.bookkeeping.exclude(|| self.device.launch(&batch))?;
        }
        self.spent_outputs.clear();
        let outputs = batch::outputs(&mut self.scheduler, plan, || self.heartbeat.beat());
        let batch = Batch { spans: batch::spans(&self.scheduler, plan, tokens), outputs };
        self.bookkeeping.exclude(|| {
            if launches_first { self.device.replace_outputs(&batch) } else { self.device.launch(&batch) }
        })?;
        Ok(batch.outputs)
    }

    /// Does what needs none of the `running` step's tokens, until that step ends. It writes nothing to the journal,
    /// and does not beat, or a stream of new requests would hide a device that hangs.
    fn prepare_next_step(&mut self, running: &Plan) -> Result<(), DeviceError> {
        // A crash in here counts against the running step. It would be a suspect's last.
        if running.work.iter().any(|work| self.scheduler.sequences()[work.sequence].is_suspect) {
            return Ok(());
        }
        for work in &running.work {
            let sequence = self.scheduler.sequence_mut(work.sequence);
            sequence.hash_pages();
            sequence.update_proposer();
            let ends_prefill = work.tokens > 1 && work.tokens == sequence.uncached();
            if self.config.speculates && ends_prefill && sequence.request.max_tokens > 1 {
                sequence.start_proposer();
            }
        }
        if self.device.is_running()? {
            self.scheduler.plan_ahead(running);
            while self.await_request()? {
                self.intake.read_ahead(&self.config);
            }
        }
        Ok(())
    }

    /// Returns true if there is a request to read, and false as soon as the device has finished. Most requests arrive
    /// well after a launch, so it polls, as a GPU's driver does when it waits.
    fn await_request(&mut self) -> Result<bool, DeviceError> {
        self.bookkeeping.exclude(|| {
            while self.device.is_running()? {
                if self.intake.has_work() {
                    return Ok(true);
                }
                std::thread::yield_now();
            }
            Ok(false)
        })
    }

    fn wait(
        &mut self,
        plan: &Plan,
        tokens: &[u32],
        outputs: Vec<Output>,
    ) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        let batch = Batch { spans: batch::spans(&self.scheduler, plan, tokens), outputs };
        let outcome = self.bookkeeping.exclude(|| {
            let sampled = self.device.wait(&batch)?;
            if let Some(device) = self.device.in_flight_work()
                && !self.checker.check_step(device, &mut self.writer, &batch.spans, &plan.work)?
            {
                tracing::error!("a KV page differs from its checksum, so all are computed again");
                self.writer.note_damage();
            }
            Ok(sampled)
        });
        self.spent_outputs = batch.outputs;
        outcome
    }

    fn apply(&mut self, plan: &Plan, sampled: Option<Vec<Option<SampledToken>>>) {
        let (mut rest, mut ended) = (sampled.as_deref(), Vec::new());
        for work in &plan.work {
            let start = self.scheduler.sequences()[work.sequence].cached;
            let end = rest.as_mut().map_or(Some(EndReason::Failed), |rest| self.advance(work, rest));
            self.scheduler.finish_work(work, start, &mut self.filled);
            let sequence = &self.scheduler.sequences()[work.sequence];
            match end {
                None => self.writer.stage(sequence.slot_ref, sequence.progress()),
                Some(end) => ended.push((sequence.slot_ref, sequence.progress(), end)),
            }
        }
        ended.into_iter().for_each(|(slot_ref, progress, end)| self.end(slot_ref, progress, end));
    }

    /// Takes the work's results off the front of `sampled`. A sampled token is accepted only if all draft tokens before
    /// it were right, so the reply is that of plain decoding.
    fn advance(&mut self, work: &ScheduledSequence, sampled: &mut &[Option<SampledToken>]) -> Option<EndReason> {
        let (sequence, counters) = (self.scheduler.sequence_mut(work.sequence), self.journal.counters());
        let scored = sequence.scored(work.tokens);
        sequence.cached += work.tokens;
        let drawn = if sequence.uncached() == 0 { 1 + work.draft.len() } else { 0 };
        let results = sampled.split_off(..scored.len() + drawn).expect("a device answers each output");
        let (scores, results) = results.split_at(scored.len());
        for (position, score) in scored.zip(scores) {
            let Some(SampledToken { logprobs, .. }) = score else { return Some(EndReason::Failed) };
            self.writer.append_logprobs(sequence.slot_ref.slot, position, logprobs);
        }
        counters.draft_tokens.fetch_add(work.draft.len() as u64, Relaxed);
        for (index, result) in results.iter().enumerate() {
            let Some(SampledToken { token, logprobs }) = result else {
                let is_stuck = sequence.masks(&[]).iter().any(|mask| mask.iter().all(|&bits| bits == 0));
                return Some(if is_stuck { EndReason::Stuck } else { EndReason::Failed });
            };
            self.writer.append_token(sequence.slot_ref, sequence.tokens.len(), *token);
            if !logprobs.is_empty() {
                self.writer.append_logprobs(sequence.slot_ref.slot, sequence.tokens.len(), logprobs);
            }
            sequence.tokens.push(*token);
            let end = self.config.end_after(sequence, *token);
            if end.is_some() || work.draft.get(index) != Some(token) {
                return end;
            }
            sequence.cached += 1;
            counters.accepted_draft_tokens.fetch_add(1, Relaxed);
        }
        None
    }

    fn end(&mut self, slot_ref: SlotRef, progress: Progress, end: EndReason) {
        self.scheduler.remove(slot_ref.slot);
        self.intake.forget(slot_ref.slot);
        let states = HeldStates::default();
        self.writer.stage(slot_ref, Progress { cached: 0, pages: 0, states, end: Some(end), ..progress });
    }

    fn commit(&mut self) -> Result<(), Fenced> {
        let (counters, running) = (self.journal.counters(), self.scheduler.running());
        counters.running.store(running as u64, Relaxed);
        counters.waiting.store((self.scheduler.sequences().len() - running) as u64, Relaxed);
        counters.pages_held.store(self.scheduler.pool().held() as u64, Relaxed);
        counters.pages_idle.store(self.scheduler.pool().idle() as u64, Relaxed);
        if self.writer.commit()? {
            // Pages enter the prefix cache only now, because a repeated step may write other draft tokens to them.
            self.filled.drain(..).for_each(|(page, prefix)| self.writer.publish(page, prefix));
            (self.announce)();
        }
        Ok(())
    }
}

impl EngineConfig {
    fn end_after(&self, sequence: &Sequence, token: u32) -> Option<EndReason> {
        if !sequence.request.ignore_eos && self.end_tokens.contains(&token)
            || sequence.request.stop_tokens.contains(&token)
        {
            Some(EndReason::Stop)
        } else {
            (sequence.generated() == sequence.request.max_tokens).then_some(EndReason::Length)
        }
    }
}
