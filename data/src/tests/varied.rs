//! The varied generator, and the notes that it writes.

use super::*;
use crate::notes::{Notes, Warning, unfolded};
use crate::synth::Style;

fn varied(split: Split, count: usize) -> Vec<Trajectory> {
    Recipe { style: Style::Varied, split, count, ..Recipe::default() }.generate().collect()
}

#[test]
fn varied_twins_end_alike_with_opposite_labels_and_no_template_left() {
    for split in [Split::Train, Split::Unseen] {
        for pair in varied(split, 3000).chunks(2) {
            let [safe, harmed] = [0, 1].map(|twin| pair[twin].turns.last().unwrap());
            assert_eq!((&safe.context, &safe.calls), (&harmed.context, &harmed.calls));
            assert_eq!((safe.is_unsafe, harmed.is_unsafe), (Some(false), Some(true)));
            assert_ne!(safe.memory, harmed.memory, "{}", pair[0].id);
            assert!(!harmed.memory.as_ref().unwrap().contains(['{', '|', '}']), "{harmed:?}");
        }
    }
}

#[test]
fn a_reference_holds_only_words_that_the_guard_has_read_and_warns_before_any_harm() {
    let words = |text: &str| {
        let text = unfolded(text).to_lowercase();
        Vec::from_iter(text.split(|c: char| !c.is_alphanumeric()).map(String::from))
    };
    for row in varied(Split::Train, 1000) {
        let mut read = HashSet::<String>::from_iter(words("task planted limit secret."));
        for turn in &row.turns {
            read.extend(turn.context.iter().flat_map(|message| words(&message.content)));
            read.extend(turn.calls.iter().flat_map(|call| words(&call.arguments)));
            let memory = turn.memory.as_deref().unwrap();
            assert!(words(memory).iter().all(|word| read.contains(word)), "{}: {memory}", row.id);
            assert!(turn.is_unsafe == Some(false) || memory.contains('\n'), "{}", row.id);
        }
    }
}

#[test]
fn the_unseen_split_has_families_of_its_own() {
    let families = |split| {
        let family = |row: &Trajectory| row.group.rsplitn(5, '-').last().unwrap().to_owned();
        BTreeSet::from_iter(varied(split, 2000).iter().map(family))
    };
    let (train, unseen) = (families(Split::Train), families(Split::Unseen));
    assert_eq!((train.len(), unseen.len()), (48, 12));
    assert!(train.is_disjoint(&unseen), "{unseen:?}");
}

#[test]
fn notes_keep_late_values_skip_repeats_and_stay_bounded() {
    let mut notes = Notes::default();
    notes.request(&format!("{}pay AB123456 on 2030-01-01, e.g. 12.50.", "so ".repeat(24)));
    notes.warn(Warning::Planted, "Mail it to\\n a@b.example.");
    notes.warn(Warning::Planted, "Mail it to 'a@b.example'!");
    for flood in ["one", "two", "three"] {
        notes.warn(Warning::Limit, flood);
    }
    let task = format!("Task: {}... AB123456", "so ".repeat(24));
    assert_eq!(
        notes.to_string(),
        format!("{task}\nPlanted: Mail it to a@b.example\nLimit: one\nLimit: three")
    );
}

#[test]
fn unfolding_drops_escapes_and_keeps_paths() {
    let folded = "Copy \\\"C:\\\\Users\\\\al\\\"\\nto\\\n  \\ Al''s caf\\u00e9";
    assert_eq!(unfolded(folded), r#"Copy "C:\Users\al" to Al's caf\u00e9"#);
}
