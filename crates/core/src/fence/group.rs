//! [`Fence::all`] and [`Fence::any`].

use std::sync::Arc;

use super::state::Listener;
use super::{Fence, Listening};
use crate::sync::Mutex;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    All,
    Any,
}

/// Its members keep it alive until it is decided, and it keeps them held.
pub(super) struct Group(Mutex<Option<Undecided>>);

struct Undecided {
    fence: Fence,
    /// How many more outcomes decide it.
    missing: usize,
    first_error: Option<(usize, Error)>,
    members: Vec<Listening>,
}

pub(super) fn join(members: Vec<Fence>, rule: Rule) -> Fence {
    let Some(first) = members.first() else {
        return Fence::resolved(match rule {
            Rule::All => Ok(()),
            Rule::Any => Err(Error::invalid("`Fence::any` needs at least one fence")),
        });
    };
    let fence = Fence::new(None, first.0.spin);
    let group = Arc::new(Group(Mutex::new(Some(Undecided {
        fence: fence.clone(),
        missing: if rule == Rule::All { members.len() } else { 1 },
        first_error: None,
        members: Vec::new(),
    }))));
    let mut members = (members.into_iter().enumerate())
        .map(|(index, member)| Listening::new(member, Listener::Member(Arc::clone(&group), index)))
        .collect();
    if let Some(undecided) = &mut *group.0.lock() {
        std::mem::swap(&mut undecided.members, &mut members);
    }
    fence
}

impl Group {
    /// Takes one member's outcome, and returns the group's if that decides it.
    pub(super) fn report(&self, index: usize, outcome: &Result<()>) -> Option<(Fence, Result<()>)> {
        let mut state = self.0.lock();
        let undecided = state.as_mut()?;
        if let Err(error) = outcome
            && undecided.first_error.as_ref().is_none_or(|(first, _)| index < *first)
        {
            undecided.first_error = Some((index, error.clone()));
        }
        undecided.missing -= 1;
        let decided = state.take_if(|undecided| undecided.missing == 0);
        drop(state);
        // Dropping the members withdraws from those still open, such as a long-lived stop signal.
        let Undecided { fence, first_error, .. } = decided?;
        Some((fence, first_error.map_or(Ok(()), |(_, error)| Err(error))))
    }
}
