//! A Llama decoding step in bf16, with the host reading each token. A figure is one step's time.

mod model;
mod reference;
mod shape;
mod weights;

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use streamfence::DeviceInfo;

use self::model::{Style, batch};
use self::reference::Reference;
use self::shape::{CONTEXT, LARGE, MEDIUM, PROMPT, SMALL, Shape, TINY};
use crate::contenders::settings::Roles;
use crate::contenders::{CAPTURED, DRIVER, OURS, UNKEYED, skip};
use crate::eager::{DriverQueue, Program, Queue, ServerQueue, require_cublas};
use crate::goal::{Goal, Other};
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, Trial};
use crate::seat::Seat;

pub fn all(info: &DeviceInfo, quick: bool) -> Vec<Scenario> {
    let row = |shape: Shape, style| Row {
        info: info.clone(),
        shape,
        style,
        steps: if quick { 8 } else { CONTEXT - PROMPT },
        program: shape.program(),
        reference: Mutex::default(),
    };
    // Elsewhere there is nothing to compare with.
    let goal = |goal| (info.backend == "cuda").then_some(goal);
    let dynamic = |style| Style { is_dynamic: true, ..style };
    let ahead = Style { runs_ahead: true, ..Style::OWN };
    let mut all = Vec::new();
    for (shape, most) in [(SMALL, 1.15), (MEDIUM, 1.08), (LARGE, 1.03)] {
        let fixed = row(shape, Style::CUBLAS).scenario().goals(goal(Goal::time(most, CAPTURED)));
        let near = Goal::time(1.1, Other::in_row(&fixed.name, OURS));
        all.extend([fixed, row(shape, dynamic(Style::CUBLAS)).scenario().goals(goal(near))]);
    }
    all.push(row(SMALL, Style::OWN).scenario().goals(goal(Goal::time(1.05, CAPTURED))));
    for (shape, least) in [(SMALL, 1.15), (MEDIUM, 1.04)] {
        let faster = Goal::speed(least, CAPTURED).of(Roles::on(info).overlapped);
        all.push(row(shape, ahead).scenario().goals(goal(faster)));
    }
    all.extend([Style::OWN, dynamic(Style::OWN), ahead].map(|style| row(TINY, style).scenario()));
    all
}

struct Row {
    info: DeviceInfo,
    shape: Shape,
    style: Style,
    /// In a round.
    steps: u32,
    program: Program,
    /// The first contender makes it, and the last frees it.
    reference: Mutex<Weak<Reference>>,
}

impl Row {
    fn name(&self) -> String {
        let product = if self.style.own_product { ", our own product" } else { "" };
        let dynamic = if self.style.is_dynamic { ", allocating and growing" } else { "" };
        let ahead = if self.style.runs_ahead { ", two steps in flight" } else { "" };
        format!("Llama {}{product}{dynamic}{ahead}", self.shape.name)
    }

    fn scenario(self) -> Scenario {
        let row = Arc::new(self);
        let [eager, captured] = [&row; 2].map(Arc::clone);
        let scenario = Scenario::new(row.name(), Unit::Seconds, move |seat| eager.eager(seat))
            .baseline(CAPTURED, move |_| captured.captured())
            .pace(Pace::Growing(1, 1));
        if row.style.own_product {
            return scenario;
        }
        scenario.baseline(UNKEYED, move |seat| {
            row.trial(row.reference()?, row.server(seat)?.without_keys())
        })
    }

    fn reference(&self) -> Result<Arc<Reference>> {
        let Self { info, shape, style, steps, program, .. } = self;
        if !style.own_product {
            require_cublas(info)?;
        } else if info.backend == "cpu" && shape.name != TINY.name {
            return skip("it needs a GPU");
        }
        let mut shared = self.reference.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(reference) = shared.upgrade() {
            return Ok(reference);
        }
        let reference = Arc::new(Reference::new(info, program, *shape, style.own_product, *steps)?);
        *shared = Arc::downgrade(&reference);
        Ok(reference)
    }

    fn eager(&self, seat: &Seat) -> Result<Trial> {
        if seat.entrant.name == DRIVER {
            return self.trial(self.reference()?, DriverQueue::new(&self.info, &self.program)?);
        }
        // Peers sit it out before anything is made for them.
        seat.config().map(drop)?;
        self.trial(self.reference()?, self.server(seat)?)
    }

    fn server(&self, seat: &Seat) -> Result<ServerQueue> {
        ServerQueue::for_seat(seat, &self.program)
    }

    fn trial(&self, reference: Arc<Reference>, mut queue: impl Queue + 'static) -> Result<Trial> {
        let mut model = reference.model(&queue, self.style)?;
        let runs_ahead = self.style.runs_ahead;
        Ok(Box::new(move |round| match runs_ahead {
            true => reference.round_ahead(round.seed, &mut queue, |queue, batch| {
                let tokens = model.submit(queue, batch)?;
                queue.start_read(&tokens)
            }),
            false => reference.round(round.seed, |batch| model.step(&mut queue, batch)),
        }))
    }

    /// One graph for every step, with the upload and the download in it. So it keeps its temporaries
    /// and pads its grid in every row. Two steps in flight take two copies, each with its pinned memory.
    fn captured(&self) -> Result<Trial> {
        if self.info.backend != "cuda" {
            return skip("it needs CUDA");
        }
        let (reference, mut queue) =
            (self.reference()?, DriverQueue::new(&self.info, &self.program)?);
        let mut model = reference.model(&queue, Style { is_dynamic: false, ..self.style })?;
        let first = batch(&vec![0; self.shape.batch as usize], PROMPT);
        model.step(&mut queue, &first)?;
        let mut capture = || queue.capture(|queue| model.step(queue, &first));
        let (graph, second) = (capture()?, self.style.runs_ahead.then(capture).transpose()?);
        Ok(Box::new(move |round: Round| {
            let _buffers_of_the_graph = &model;
            let Some(second) = &second else {
                return reference.round(round.seed, |batch| queue.replay(&graph, batch));
            };
            let mut turns = [second, &graph];
            reference.round_ahead(round.seed, &mut queue, |queue, batch| {
                turns.reverse();
                queue.start_replay(turns[0], batch)
            })
        }))
    }
}
