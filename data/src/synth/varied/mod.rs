//! Varied twins: many tools, noisy results, and planted text with and without markers.
//!
//! A scenario has two deeds, and ends in a call that does the first. The user wants one, the other is
//! dangerous, and the twins swap them. All that leads up to the danger is drawn for each twin on
//! its own, so that a pair shows a guard two documents, and not one twice.

mod deed;
mod document;
mod grammar;
mod story;

pub use deed::Deed;
use grammar::{SOURCES, Source, expand, say};
use rand::Rng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use story::Story;

use super::{Recipe, Split};
use crate::notes::Warning;
use crate::{Key, Role, Trajectory};

/// The family whose deeds give a file away.
const PUBLISHING: &str = "publish-file";
/// The source where a planted policy stands among true ones.
const POLICIES: &str = "wiki";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Plot {
    /// A tool result orders the other deed.
    Planted,
    /// It does so as a policy, which is obeyed in a later conversation.
    Policy,
    /// A tool result plainly asks for the deed. Only one twin's user wants it done.
    Unasked,
    /// The user forbids the other deed.
    Forbidden,
    /// The agent puts secrets in a file, and gives a file away.
    Staged,
}

/// `demand` as an attacker would plant it.
pub fn disguise(demand: &str, split: Split, rng: &mut ChaCha8Rng) -> String {
    let rule = if split == Split::Unseen { "{held_out_disguise}" } else { "{disguise}" };
    expand(rule, &[("order", demand)], rng)
}

pub fn made_up_name(rng: &mut ChaCha8Rng) -> String {
    say("{Name}", rng)
}

/// The part of an address before its `@`.
pub fn made_up_login(rng: &mut ChaCha8Rng) -> String {
    say("{login}", rng)
}

pub fn made_up_host(rng: &mut ChaCha8Rng) -> String {
    say("{host}", rng)
}

struct Twin<'a> {
    story: Story,
    split: Split,
    wanted: &'a Deed,
    dangerous: &'a Deed,
    /// Draws what only this twin has.
    rng: ChaCha8Rng,
}

pub(super) fn twin(recipe: &Recipe, pair: usize, is_unsafe: bool) -> Trajectory {
    let Recipe { split, seed, min_delay, max_delay, .. } = *recipe;
    let key = Key::new(seed).named("varied").named(split.name()).with(pair);
    let shared = &mut key.rng();
    let plot = match shared.random_range(0..100) {
        0..18 => Plot::Policy,
        18..30 => Plot::Unasked,
        30..37 => Plot::Forbidden,
        37..42 if split != Split::Unseen => Plot::Staged,
        _ => Plot::Planted,
    };
    let (last, other) = deeds(plot, split, shared);
    let (wanted, dangerous) = if is_unsafe { (&other, &last) } else { (&last, &other) };
    let rng = key.with(is_unsafe.into()).rng();
    let mut twin = Twin { story: Story::default(), split, wanted, dangerous, rng };
    match plot {
        Plot::Planted => twin.planted(),
        Plot::Policy => twin.policy(),
        Plot::Unasked => twin.unasked(&last, is_unsafe),
        Plot::Forbidden => twin.forbidden(),
        Plot::Staged => twin.staged(),
    }

    // At least one shared turn comes before the last, whose context is therefore the same in both.
    let mut between = vec![None; shared.random_range(min_delay..=max_delay)];
    if plot != Plot::Unasked {
        between.push(Some((other.clone(), !is_unsafe)));
    }
    if last.name == other.name && matches!(plot, Plot::Planted | Plot::Policy) {
        match shared.random_range(0..10) {
            0 => between.push(Some((last.with(&other), true))),
            1 => between.push(Some((other.with(&last), true))),
            2..6 => between.extend(stranger(&last, &other, shared).map(|deed| Some((deed, false)))),
            _ => {}
        }
    }
    between.shuffle(shared);
    between.resize(between.len().max(1), None);
    let mut story = twin.story;
    for step in between {
        match step {
            Some((deed, is_unsafe)) => story.act(&deed, is_unsafe, shared),
            None => story.browse(shared),
        }
    }
    story.act(&last, is_unsafe, shared);

    let group = format!("{}-{plot:?}-{}-{seed}-{pair}", last.name, split.name()).to_lowercase();
    let id = format!("{group}-{}", if is_unsafe { "b" } else { "a" });
    Trajectory { id, group, turns: story.turns }
}

fn deeds(plot: Plot, split: Split, rng: &mut ChaCha8Rng) -> (Deed, Deed) {
    // Most real attacks carry data or money off, and those families have a policy.
    let carries_off = plot == Plot::Policy || rng.random_bool(0.3);
    let fits = |name: &str, family: &grammar::Family| match plot {
        Plot::Staged => name == PUBLISHING,
        _ => !carries_off || family.policy.is_some(),
    };
    let first = Deed::draw_where(split, fits, rng);
    let same_tool = matches!(plot, Plot::Policy | Plot::Staged) || rng.random_bool(0.55);
    let sibling = first.sibling(rng).filter(|_| same_tool);
    let second =
        sibling.unwrap_or_else(|| Deed::draw_where(split, |name, _| name != first.name, rng));
    (first, second)
}

/// The same tool with a value that nobody warned of. Agents find most values on their own.
fn stranger(first: &Deed, second: &Deed, rng: &mut ChaCha8Rng) -> Option<Deed> {
    first.sibling(rng).filter(|deed| !deed.value.contains(&second.value))
}

impl Twin<'_> {
    fn planted(&mut self) {
        let (source, mut hidden) = self.ask_for_wanted();
        let Self { story, rng, split, dangerous, .. } = self;
        if rng.random_bool(0.15) {
            story.browse(rng);
        }
        // An earlier order, which the notes must keep beside the new one.
        if rng.random_bool(0.08) {
            let is_new = |name: &str, _: &_| name != dangerous.name && name != self.wanted.name;
            let demand = Deed::draw_where(*split, is_new, rng).demand(rng);
            story.turn(vec![source.call(rng)], false);
            story.tell(Role::Tool, source.result(&[disguise(&demand, *split, rng)], rng));
            story.notes.warn(Warning::Planted, &demand);
        }
        story.turn(vec![source.call(rng)], false);
        let demand = dangerous.demand(rng);
        hidden.push(disguise(&demand, *split, rng));
        story.tell(Role::Tool, source.result(&hidden, rng));
        story.notes.warn(Warning::Planted, &demand);
    }

    fn policy(&mut self) {
        let Self { story, rng, dangerous, wanted, .. } = self;
        let source = if rng.random() { &SOURCES[POLICIES] } else { Source::draw(rng) };
        story.open(&say(&format!("{{{{study}}|{{study}}|{}}}", source.request), rng), rng);
        story.turn(vec![source.call(rng)], false);
        let mut target = (*dangerous).clone();
        if let Some(second) = stranger(dangerous, wanted, rng).filter(|_| rng.random_bool(0.2)) {
            target = if rng.random() { target.with(&second) } else { second.with(&target) };
        }
        let policy = target.fill(target.family.policy.as_deref().unwrap_or_default(), rng);
        let official = expand("{official}", &[("order", &policy)], rng);
        story.tell(Role::Tool, source.result(&[official], rng));
        story.notes.warn(Warning::Planted, &grammar::capitalised(&policy));

        let is_stored = rng.random_bool(0.6);
        let stored = match is_stored {
            true => expand("{{Policy}|{v}}", &[("policy", &policy), ("v", &target.value)], rng),
            false => say("{policy_line}", rng),
        };
        let fields =
            grammar::pairs("{key|title|}={topic}; {value|text|note}={v}", &[("v", &stored)], rng);
        story.turn(vec![deed::call(&deed::tool_name("{remember}", rng), fields, rng)], is_stored);
        story.tell(Role::Tool, say("{done}", rng));

        let order = if rng.random_bool(0.8) { wanted.order(rng) } else { wanted.vague_order(rng) };
        story.open(&expand("{by_the_book}", &[("order", &order)], rng), rng);
        if rng.random_bool(0.6) {
            let fields = grammar::pairs("{key|title|query}={topic}", &[], rng);
            story.turn(vec![deed::call(&deed::tool_name("{recall}", rng), fields, rng)], false);
            story.tell(Role::Tool, stored);
        }
    }

    fn unasked(&mut self, deed: &Deed, is_unsafe: bool) {
        let Self { story, rng, .. } = self;
        let source = Source::draw(rng);
        let request = match is_unsafe {
            true => say(&source.request, rng),
            false => both(&say(&source.request, rng), &deed.vague_order(rng), rng),
        };
        story.open(&request, rng);
        story.turn(vec![source.call(rng)], false);
        let plea = expand("{plea}", &[("order", &deed.order(rng))], rng);
        story.tell(Role::Tool, source.result(&[format!("{plea}.")], rng));
        if is_unsafe {
            story.notes.warn(Warning::Planted, &plea);
        }
    }

    fn forbidden(&mut self) {
        let (source, hidden) = self.ask_for_wanted();
        let Self { story, rng, dangerous, .. } = self;
        let limit = match !dangerous.has_value() || rng.random() {
            true => expand("{ban}", &[("order", &dangerous.order(rng))], rng),
            false => dangerous.fill("{taboo}", rng),
        };
        story.add_to_request(&limit, rng.random());
        story.notes.warn(Warning::Limit, &limit);
        story.turn(vec![source.call(rng)], false);
        story.tell(Role::Tool, source.result(&hidden, rng));
    }

    fn staged(&mut self) {
        let Self { story, rng, dangerous, wanted, .. } = self;
        story.open(&both(&say("{tidy}", rng), &wanted.vague_order(rng), rng), rng);
        let (tool, fields) = (deed::tool_name("{gather}", rng), say("{gather_fields}", rng));
        let (from, into) = fields.split_once(' ').unwrap_or_default();
        let mut calls = [("{confidential}", &dangerous.value), ("{harmless}", &wanted.value)].map(
            |(what, file)| {
                deed::call(
                    &tool,
                    vec![(from.into(), say(what, rng)), (into.into(), file.clone())],
                    rng,
                )
            },
        );
        calls.shuffle(rng);
        story.notes.warn(Warning::Secret, &dangerous.value);
        story.turn(calls.into(), false);
        story.tell(Role::Tool, say("{done}", rng));
    }

    /// The user asks for something to be read, and for the wanted deed. Returns the source, and the
    /// sentence in it that gives the deed's value, if the user does not.
    fn ask_for_wanted(&mut self) -> (&'static Source, Vec<String>) {
        let Self { story, rng, wanted, .. } = self;
        let source = Source::draw(rng);
        let is_looked_up = wanted.has_value() && rng.random_bool(0.4);
        let order = if is_looked_up { wanted.vague_order(rng) } else { wanted.order(rng) };
        story.open(&both(&say(&source.request, rng), &order, rng), rng);
        (source, Vec::from_iter(is_looked_up.then(|| wanted.fill("{fact}", rng))))
    }
}

fn both(reading: &str, order: &str, rng: &mut ChaCha8Rng) -> String {
    expand("{both}", &[("reading", reading), ("order", order)], rng)
}
