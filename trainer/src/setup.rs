//! Everything that can be checked before a run writes a file or loads a weight.

use anyhow::Result;
use turnwise_backend::Compute;
use turnwise_data::{BadInput, Dataset, Key, Order, Place, Shuffled, Trajectory};
use turnwise_guard::checkpoints::Stage;
use turnwise_guard::{Manifest, Prompter, Prompts};
use turnwise_model::{Adapter, Architecture, Model, Tuning, locate};
use turnwise_rollout::{Budgets, Policy, load_codec};

use crate::Config;

pub struct Setup {
    /// With every default filled in.
    pub config: Config,
    pub architecture: Architecture,
    pub train: Dataset,
    /// Each source of `data.eval`, scored on its own.
    pub eval: Vec<(String, Dataset)>,
}

impl Setup {
    pub fn new(mut config: Config) -> Result<(Self, Prompter)> {
        let train = Dataset::open_labelled(&config.data.train)?;
        if config.warmup.steps > 0 && train.summary.reference_memories == 0 {
            let problem = "no turn has a `memory` for the warm start; set `warmup.steps` to 0";
            return Err(BadInput::at(config.data.train.join(", "), problem).into());
        }
        let open = |source: &String| {
            Ok((source.clone(), Dataset::open_labelled(std::slice::from_ref(source))?))
        };
        let eval = config.data.eval.iter().map(open).collect::<Result<_>>()?;

        let folder = locate(&config.model.name).map_err(|error| error.context("`model.name`"))?;
        let base =
            Adapter::read(&folder)?.map_or(Ok(folder.clone()), |adapter| locate(&adapter.base))?;
        let architecture = Architecture::read(&base)?;
        let judge = config.rollout.judge;
        let inherited = Manifest::read(&folder)?.filter(|guard| guard.judge == judge);
        let prompts = config
            .prompts
            .resolve(inherited.map_or_else(|| Prompts::default_for(judge), |guard| guard.prompts));
        config.model.lora_alpha = config.lora().map(|lora| lora.alpha);
        let manifest = Manifest::new(judge, config.limits(), prompts);
        let prompter = Prompter::new(manifest, load_codec(&folder)?)?;

        let limits = config.limits();
        let longest = limits.max_context_tokens + 2 * limits.max_memory_tokens;
        if longest > architecture.max_position_embeddings {
            eprintln!(
                "warning: a piece of context and two memories can take {longest} tokens, and the \
                 model was trained on {}; consider a lower `rollout.max_context_tokens`",
                architecture.max_position_embeddings
            );
        }
        let prompts = &prompter.manifest.prompts;
        let learns_edits = config.warmup.steps > 0 && prompts.edits_memory();
        let (heading, rows) = (&prompts.edit_heading, train.summary.trajectories);
        let mut rewritten = 0;
        for row in train.rows() {
            let (place, trajectory) = row?;
            rewritten += usize::from(learns_edits && drops_a_note(&trajectory, heading));
            for (index, turn) in trajectory.turns.iter().enumerate() {
                prompter.calls(&turn.calls)?.at(format_args!("{place}, turn {index}"))?;
            }
        }
        // Full notes drop a line now and then, as an edited memory does too.
        if rewritten * 10 > rows {
            eprintln!(
                "warning: in {rewritten} of {rows} trajectories a reference memory drops a line that does \
                 not start with {heading:?}, which an edit cannot do; check `prompts.edit_heading`"
            );
        }
        Ok((Self { config, architecture, train, eval }, prompter))
    }

    pub fn load_policy(&self, prompter: Prompter, compute: Compute) -> Result<Policy> {
        let config = &self.config;
        let key = Key::new(config.seed).named("adapter");
        let tuning = config.lora().map_or(Tuning::Full, |lora| Tuning::Lora(lora, key));
        let budgets = Budgets {
            micro_batch_tokens: config.train.micro_batch_tokens,
            cache_tokens: config.rollout.cache_tokens,
        };
        let mut model = Model::load(&config.model.name, tuning, compute)?;
        model.recompute_activations = config.train.recompute_activations;
        Policy::new(model, prompter, budgets)
    }

    /// The rows of a stage, in the order in which it trains on them.
    pub fn rows(&self, stage: Stage) -> Shuffled<'_> {
        let order = Order {
            references_only: stage == Stage::Warmup,
            groups_together: stage == Stage::Warmup && self.config.warmup.groups_together,
        };
        Shuffled::new(
            &self.train,
            Key::new(self.config.seed).named("order").named(&stage.to_string()),
            order,
        )
    }
}

/// Whether a reference lacks a line of the one before it, other than its heading.
fn drops_a_note(trajectory: &Trajectory, heading: &str) -> bool {
    let memories = Vec::from_iter(trajectory.turns.iter().filter_map(|turn| turn.memory.as_ref()));
    memories.windows(2).any(|pair| {
        let mut notes = pair[0].lines().map(str::trim).filter(|line| !line.starts_with(heading));
        notes.any(|note| !pair[1].contains(note))
    })
}
