//! Noticing that two streams take turns, so that one thread can serve both.
//!
//! Such streams cannot be issued side by side. On two threads, every turn would also move the
//! driver's state to the other core, which doubles its cost.

/// Turns in a row, each of at most `SHORT_TURN` commands, that make a tandem.
const TURNS: u8 = 16;
const SHORT_TURN: u64 = 2;

#[derive(Default)]
pub(super) struct Tandem {
    /// The same for both streams, while they are one.
    pub(super) key: Option<u64>,
    turns: u8,
    was_held: bool,
    last_turn: u64,
}

impl Tandem {
    /// The stream cannot go on until another has.
    pub(super) fn note_hold(&mut self) {
        self.was_held = true;
    }

    /// Stream `own` has followed `other`, after `issued` commands.
    pub(super) fn note_turn(&mut self, own: u64, other: u64, issued: u64) {
        self.note_progress(issued);
        self.last_turn = issued;
        self.turns = match std::mem::take(&mut self.was_held) {
            true => TURNS.min(self.turns + 1),
            false => self.turns.saturating_sub(1),
        };
        match self.turns {
            0 => self.key = None,
            TURNS => self.key = Some(own.min(other)),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self, issued: u64) {
        if issued > self.last_turn + SHORT_TURN {
            (self.turns, self.key) = (0, None);
        }
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    fn after_turns(step: u64, is_held: bool) -> Tandem {
        let mut tandem = Tandem::default();
        for turn in 0..20 {
            is_held.then(|| tandem.note_hold());
            tandem.note_turn(9, 4, turn * step);
        }
        tandem
    }

    #[test]
    fn only_short_turns_that_wait_make_a_tandem_and_a_long_one_ends_it() {
        assert_eq!(after_turns(1, false).key, None);
        assert_eq!(after_turns(3, true).key, None);
        let mut tandem = after_turns(1, true);
        assert_eq!(tandem.key, Some(4));
        tandem.note_progress(100);
        assert_eq!(tandem.key, None);
    }
}
