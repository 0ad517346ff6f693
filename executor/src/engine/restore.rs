//! Makes a sequence of what the journal has of a request.

use standfast_control::{BIASES_MAX, WEIGHTS};
use standfast_device::{NO_PAGE, PAGE_TOKENS};
use standfast_journal::{Damaged, Journal, Progress, SlotRef, Writer};

use super::EngineConfig;
use crate::sequence::{GrammarState, Sequence};
use crate::states::StateTable;
use crate::token_limits::TokenLimits;

/// If its page table or its state fails any check, a sequence starts without pages and prefills again.
pub fn restore(
    journal: &Journal,
    writer: &Writer<'_>,
    config: &EngineConfig,
    slot_ref: SlotRef,
    progress: Progress,
) -> Result<Sequence, Damaged> {
    let mut sequence = read_sequence(journal, config, slot_ref, progress)?;
    if let Some((pages, states)) = recover(writer, &mut sequence, progress) {
        (sequence.pages, sequence.states, sequence.cached) = (pages, states, progress.cached);
    }
    Ok(sequence)
}

/// It leaves out the spare state slots, which a dead executor's step may still be writing.
fn recover(writer: &Writer<'_>, sequence: &mut Sequence, progress: Progress) -> Option<(Vec<u32>, StateTable)> {
    let (Sequence { slot_ref, paging, .. }, Progress { cached, pages: entries, .. }) = (&*sequence, progress);
    let (slot_ref, paging) = (*slot_ref, *paging);
    if cached >= sequence.tokens.len()
        || !entries.is_multiple_of(paging.groups())
        || !(cached.div_ceil(PAGE_TOKENS)..=sequence.runs()).contains(&(entries / paging.groups()))
    {
        return None;
    }
    let full = sequence.prefixes(cached / PAGE_TOKENS);
    let (held, mut table) = (writer.recover_pages(slot_ref, entries, full)?, vec![NO_PAGE; entries]);
    paging.held(0..entries, full.len()).zip(held).for_each(|(entry, page)| table[entry] = page);
    if paging.state_pages == 0 || cached == 0 {
        return Some((table, StateTable::default()));
    }
    Some((table, StateTable::recovered(progress.states.current()?, writer.recover_state(slot_ref, progress, full)?)))
}

/// The sequence has no pages yet.
pub fn read_sequence(
    journal: &Journal,
    config: &EngineConfig,
    slot_ref: SlotRef,
    progress: Progress,
) -> Result<Sequence, Damaged> {
    let (request, prompt_len) = (journal.request(slot_ref.slot)?, journal.prompt_len(slot_ref.slot));
    let tokens = journal.tokens(slot_ref.slot, 0..prompt_len + progress.generated)?;
    let mut named_tokens = tokens.iter().chain(request.logit_bias.iter().map(|(token, _)| token));
    let is_valid = prompt_len > request.replied_tokens
        && progress.generated < request.max_tokens
        && request.max_tokens <= journal.dims().context - prompt_len
        && request.logprobs.is_none_or(|top| top <= standfast_journal::TOP_LOGPROBS_MAX)
        && (request.logprobs.is_some() || !request.scores_prompt)
        && WEIGHTS.contains(&request.weight)
        && request.logit_bias.len() <= BIASES_MAX
        && named_tokens.all(|&token| (token as usize) < config.vocabulary);
    if !is_valid {
        return Err(Damaged);
    }
    let (prompt, reply) = tokens.split_at(prompt_len);
    let mut sequence = Sequence::new(slot_ref, journal.dims().paging, request, prompt, reply);
    sequence.limits = TokenLimits::new(&sequence.request, config.vocabulary, &config.end_tokens);
    if let Some(grammar) = sequence.request.grammar.take() {
        let reply = &tokens[prompt_len - sequence.request.replied_tokens..];
        sequence.grammar = GrammarState::Compiling((config.compiler)(&sequence.request.tenant, &grammar, reply));
    }
    Ok(sequence)
}
