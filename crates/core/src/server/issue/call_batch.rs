//! A batch that holds native calls. The call thread gets all of it at once.
//!
//! Unless the calls have keys, nothing tells what a closure will queue, so the batch is captured anew
//! every time. That costs less than running it, as long as an earlier graph can be updated to match.

use std::time::Instant;

use super::backlog::Backlog;
use super::captured::{CapturedGraph, CapturedGraphs, Contents, Held};
use super::job::Job;
use super::library::{Call, Library};
use crate::backend::OwnedLaunch;
use crate::server::commands::download::Output;
use crate::server::commands::{Op, Outcome};
use crate::server::flight::Flight;
use crate::server::plan::Form;
use crate::{Error, Result};

enum Item {
    Launch(OwnedLaunch),
    Call(Call),
    Nothing,
}

impl Item {
    fn queue(&self, library: &mut Library<'_>) -> Result<()> {
        match self {
            Self::Launch(launch) => library.stream.launch(launch.borrow()),
            Self::Call(call) => library.call(call, None).map(drop),
            Self::Nothing => Ok(()),
        }
    }

    /// Gives nothing for a call with no key.
    fn held(&self) -> Option<Held> {
        match self {
            Self::Launch(launch) => Some(Held::Launch(launch.borrow().into())),
            Self::Call(call) => call.key.clone().map(Held::Call),
            Self::Nothing => Some(Held::Nothing),
        }
    }
}

/// What came of a batch.
#[derive(Default)]
pub(super) struct Ran {
    /// The commands that went out, and why the next one did not.
    pub(super) commands: usize,
    pub(super) failure: Option<Error>,
    pub(super) was_captured: bool,
    /// Whether the capture fitted a graph that was there already.
    pub(super) has_fitted: bool,
    /// Why a capture came to nothing.
    pub(super) refusal: Option<Error>,
    /// Earlier launches of these may be in flight.
    unused: Vec<CapturedGraph>,
}

pub(super) struct CallBatch {
    pub(super) since: Instant,
    job: Job<Ran>,
    commands: usize,
    output: Option<Output>,
}

impl CallBatch {
    /// Hands the first `commands` of the backlog over, to be captured if there are `graphs`.
    pub(super) fn start(
        backlog: &mut Backlog,
        commands: usize,
        graphs: Option<CapturedGraphs>,
        flight: &mut Flight,
    ) -> Result<Self> {
        let item = |index| {
            if let Some(launch) = backlog.node(index) {
                return Item::Launch(launch.into());
            }
            let command = &mut backlog.commands[index];
            let Op::NativeWork(work) = &mut command.op else { return Item::Nothing };
            work.take_call(&command.operands).map_or(Item::Nothing, Item::Call)
        };
        let items: Vec<_> = (0..commands).map(item).collect();
        if items.iter().any(|item| matches!(item, Item::Call(Call { key: None, .. }))) {
            flight.lane().calls.expect_more();
        }
        flight.before_work();
        let job = Job::on_stream(flight, move |library| Ok(run(items, graphs, library)))?;
        Ok(Self { since: Instant::now(), job, commands, output: backlog.take_output(commands) })
    }

    /// What it came to, or else what the stream waits for.
    pub(super) fn poll(&mut self, backlog: &Backlog, flight: &mut Flight) -> Result<Ran, Outcome> {
        let mut ran = self
            .job
            .poll(flight)?
            .unwrap_or_else(|error| Ran { failure: Some(error), ..Ran::default() });
        for member in &backlog.members()[..self.commands] {
            match member.form {
                _ if ran.was_captured => flight.add_load(member.weight),
                Form::Call => flight.count_foreign_work(),
                _ => flight.count_call(member.weight),
            }
        }
        ran.unused.drain(..).for_each(|graph| flight.keep(graph));
        match self.output.take() {
            Some(output) if ran.failure.is_none() => output.hand_to(flight),
            Some(output) => flight.keep(output),
            None => {}
        }
        ran.failure = ran.failure.map(|error| {
            let command = &backlog.commands[ran.commands];
            match command
                .as_launch()
                .map(|launch| flight.lane().server.modules.name_of(launch.kernel))
            {
                Some(name) => error.during_launch(&name, &command.site),
                None => error.during(&command.site),
            }
        });
        Ok(ran)
    }
}

fn run(items: Vec<Item>, graphs: Option<CapturedGraphs>, library: &mut Library<'_>) -> Ran {
    let mut ran = Ran { commands: items.len(), ..Ran::default() };
    match graphs.map(|graphs| capture(&items, &graphs, library, &mut ran)) {
        Some(Ok(())) => ran.was_captured = true,
        refusal => ran.refusal = refusal.and_then(Result::err),
    }
    for (index, item) in items.into_iter().enumerate() {
        // Whatever went wrong with a capture, none of it has run. So this gives the true outcome.
        let is_due = !ran.was_captured && ran.failure.is_none();
        let queued =
            is_due.then(|| library.stream.driver().check().and_then(|()| item.queue(library)));
        let dropped = if let Item::Call(call) = item { call.finish() } else { Ok(()) };
        if let (Err(error), None) = (queued.unwrap_or(Ok(())).and(dropped), &ran.failure) {
            (ran.commands, ran.failure) = (index, Some(error));
        }
    }
    ran
}

fn capture(
    items: &[Item],
    graphs: &CapturedGraphs,
    library: &mut Library<'_>,
    ran: &mut Ran,
) -> Result<()> {
    let capture =
        library.capture(|library| items.iter().try_for_each(|item| item.queue(library)))?;
    let held: Option<Vec<_>> = items.iter().map(Item::held).collect();
    let contents = held.and_then(|held| Contents::of(&capture, held));
    ran.has_fitted = graphs.launch(capture, contents, library.stream, &mut ran.unused)?;
    Ok(())
}
