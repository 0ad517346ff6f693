//! How often a draft program has been right about one sequence.

/// What is assumed of each new request, so that one tenant's text says nothing about another's.
const PRIOR: f32 = 0.7;
/// How many samples the prior is worth, and about how many recent samples the averages cover.
const SAMPLE_COUNTS: [f32; 2] = [6.0, 24.0];
/// Without drafts, a record fades over about so many steps, until it is worth another try.
const FADING_STEPS: f32 = 512.0;
/// The usual chances of a token to which the draft program gives no probability, and all of it.
const USUAL_CHANCES: [f32; 2] = [0.35, 0.98];

pub struct Acceptance {
    /// The share of draft tokens that were right, of those with no wrong one before them.
    pub rate: f32,
    /// The mean of their usual chances.
    usual: f32,
    samples: f32,
}

impl Acceptance {
    pub const NEW: Self = Self { rate: PRIOR, usual: PRIOR, samples: SAMPLE_COUNTS[0] };

    /// Of a token to which the draft program gives this `probability`.
    pub fn chance(&self, probability: f32) -> f32 {
        (usual_chance(probability) * self.rate / self.usual).min(USUAL_CHANCES[1])
    }

    pub fn record(&mut self, probability: f32, was_right: bool) {
        self.samples = (self.samples + 1.0).min(SAMPLE_COUNTS[1]);
        self.rate += (f32::from(was_right) - self.rate) / self.samples;
        self.usual += (usual_chance(probability) - self.usual) / self.samples;
    }

    pub fn fade(&mut self) {
        self.rate += (PRIOR - self.rate) / FADING_STEPS;
    }
}

fn usual_chance(probability: f32) -> f32 {
    let [least, most] = USUAL_CHANCES;
    (least + (most - least) * probability).max(least)
}
