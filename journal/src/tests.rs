use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::*;

fn journal_with_two_requests() -> Journal {
    let journal = Journal::create(JournalDims {
        slots: 2,
        context: 10_000,
        pages: 8,
        page_tokens: 2,
        paging: Paging::PLAIN,
        vector_len: 0,
    })
    .unwrap();
    journal.submit(0, &Request::default(), &[5, 6, 7]);
    journal.submit(1, &Request::default(), &[8]);
    journal
}

fn generated(generated: usize) -> Progress {
    Progress { generated, ..Progress::default() }
}

fn both(journal: &Journal) -> [Option<usize>; 2] {
    [0, 1].map(|slot| journal.progress(slot).map(|progress| progress.generated))
}

#[test]
fn a_step_appears_whole_at_its_commit() {
    let journal = journal_with_two_requests();
    let mut writer = Writer::take_over(&journal);
    for step in 1..4 {
        let before = both(&journal);
        writer.stage(journal.slot_ref(0), generated(99));
        writer.stage(journal.slot_ref(0), generated(step));
        writer.stage(journal.slot_ref(1), generated(step));
        assert_eq!(both(&journal), before);
        writer.commit().unwrap();
        assert_eq!(both(&journal), [Some(step); 2]);
    }
}

#[test]
fn a_takeover_fences_the_old_writer_and_discards_its_half_step() {
    let journal = journal_with_two_requests();
    let mut old = Writer::take_over(&journal);
    old.stage(journal.slot_ref(0), generated(1));
    old.commit().unwrap();
    old.stage(journal.slot_ref(0), generated(2));

    let mut new = Writer::take_over(&journal);
    assert!(old.commit().is_err());
    new.stage(journal.slot_ref(1), generated(7));
    new.commit().unwrap();
    assert_eq!(both(&journal), [Some(1), Some(7)]);
}

#[test]
fn a_slot_is_free_once_both_sides_are_done_and_then_starts_afresh() {
    let journal = journal_with_two_requests();
    let mut writer = Writer::take_over(&journal);
    journal.close(0);
    for slot in [0, 1] {
        assert!(!journal.is_free(slot));
        writer.stage(journal.slot_ref(slot), Progress { end: Some(EndReason::Length), ..generated(1) });
    }
    writer.commit().unwrap();
    assert!(journal.is_free(0) && !journal.is_free(1));
    journal.submit(0, &Request::default(), &[1]);
    assert!(journal.is_live(0) && !journal.is_closed(0) && journal.progress(0).is_none());
}

#[test]
fn a_reader_never_sees_a_torn_or_older_record() {
    const STEPS: usize = 300_000;
    let journal = journal_with_two_requests();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = Writer::take_over(&journal);
            for step in 1..=STEPS {
                writer.stage(journal.slot_ref(0), Progress { cached: step, pages: step, ..generated(step) });
                writer.commit().unwrap();
            }
        });
        let mut last = 0;
        while last < STEPS {
            let progress = journal.progress(0).unwrap_or_default();
            assert!(progress.generated >= last && [progress.cached, progress.pages] == [progress.generated; 2]);
            last = progress.generated;
        }
    });
}

#[test]
fn pages_are_recovered_only_for_their_own_request_or_for_its_tenant_and_tokens() {
    let journal = journal_with_two_requests();
    let (mut writer, [first, second]) = (Writer::take_over(&journal), [0, 1].map(|slot| journal.slot_ref(slot)));
    let prefix = |tenant: &str, cache_salt: &str, tokens: &[u32]| {
        PrefixHash::empty(&Request { tenant: tenant.into(), cache_salt: cache_salt.into(), ..Request::default() })
            .then(tokens)
    };
    let own = prefix("ab", "", &[5, 6]);
    writer.append_pages(first, &[4, 1], 0, 0);
    assert_eq!(writer.recover_pages(first, 2, &[own]), Some(vec![4, 1]));
    writer.publish(4, own);
    writer.append_pages(second, &[4, 2], 0, 1);
    assert_eq!(writer.recover_pages(first, 2, &[own]), Some(vec![4, 1]));
    assert_eq!(writer.recover_pages(second, 2, &[own]), Some(vec![4, 2]));
    for other in [prefix("b", "", &[5, 6]), prefix("a", "b", &[5, 6]), prefix("ab", "", &[5, 0])] {
        assert_eq!(writer.recover_pages(first, 2, &[other]), None);
    }
    assert_eq!(writer.recover_pages(first, 2, &[]), None, "it would write a page that others read");
    assert_eq!(writer.recover_pages(first, 9_999, &[own]), None);
    for wrong in [2, 8] {
        journal.page_table(0)[1].store(wrong, Relaxed);
        assert_eq!(writer.recover_pages(first, 2, &[own]), None);
    }
}

#[test]
fn a_large_request_gives_its_memory_back() {
    let journal = journal_with_two_requests();
    let before = journal.memory().allocated().unwrap();
    journal.submit(1, &Request::default(), &[1; 9_000]);
    assert!(journal.memory().allocated().unwrap() > before);
    journal.trim(1).unwrap();
    assert!(journal.memory().allocated().unwrap() <= before);
    assert_eq!(journal.tokens(0, 0..3).unwrap(), [5, 6, 7]);
}

#[test]
fn a_move_copies_what_a_step_reads_and_a_quarantine_takes_what_it_writes() {
    let paging = Paging { full_groups: 1, window_groups: 1, window_runs: 1, state_pages: 2 };
    let journal =
        Journal::create(JournalDims { slots: 1, context: 8, pages: 16, page_tokens: 2, paging, vector_len: 0 })
            .unwrap();
    let (slot_ref, mut writer) = (journal.submit(0, &Request::default(), &[1; 7]), Writer::take_over(&journal));
    writer.append_pages(slot_ref, &[0, 1, 2, 3, 4, 5, 6, 7], 0, 0);
    writer.append_state(slot_ref, 0, &[10, 11], false);
    writer.append_state(slot_ref, 2, &[12, 13], false);
    let states = HeldStates { slots: 0b101, current: 0b100 };
    let progress = Progress { cached: 5, pages: 8, states, ..Progress::default() };
    writer.stage(slot_ref, progress);
    writer.commit().unwrap();
    assert_eq!(journal.partial_pages(), [0, 2, 3, 4, 5, 12, 13]);
    assert_eq!(writer.quarantine_exposed_pages(), [4, 5, 6, 7, 10, 11]);

    let full = [PrefixHash::empty(&Request::default()); 2];
    assert_eq!(writer.recover_state(slot_ref, progress, &full), Some(vec![12, 13]));
    writer.publish(13, full[1].of_state(1));
    assert_eq!(writer.recover_state(slot_ref, progress, &full), None, "it is the state at another position");
    assert_eq!(writer.recover_state(slot_ref, Progress { cached: 4, ..progress }, &full), Some(vec![12, 13]));
}
