//! What a stream's submitters have left for its issuer.
//!
//! The issuer collects it all at once, by swapping it for an empty one. So a burst of launches moves
//! between cores as a few dense runs of memory, and in a steady state nothing is allocated.

use super::command::{Command, Op};
use crate::backend::{PackedArgs, RawKernel};
use crate::error::Site;
use crate::{Fence, LaunchConfig};

pub(super) enum Message {
    Command(Command),
    /// Asks that the fence resolve when the commands up to this number are done. It needs no room.
    Fence(u64, Fence),
}

/// A message as it is stored. Launches are the many, so the rest make way for them.
enum Letter {
    Launch { kernel: RawKernel, config: LaunchConfig, words: u32, site: Site },
    Command(Box<Command>),
    Fence(u64, Fence),
}

#[derive(Default)]
pub(super) struct Mail {
    letters: Vec<Letter>,
    /// The launches' arguments, one after another.
    words: Vec<u64>,
}

impl Mail {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    #[inline]
    pub(super) fn add_launch(
        &mut self,
        kernel: RawKernel,
        config: LaunchConfig,
        args: &PackedArgs,
        site: Site,
    ) {
        self.words.extend_from_slice(args.words());
        self.letters.push(Letter::Launch {
            kernel,
            config,
            words: args.words().len() as u32,
            site,
        });
        claim_ahead(&self.letters, 6);
        claim_ahead(&self.words, 32);
    }

    pub(super) fn add(&mut self, message: Message) {
        self.letters.push(match message {
            Message::Command(command) => Letter::Command(Box::new(command)),
            Message::Fence(number, fence) => Letter::Fence(number, fence),
        });
    }

    /// Hands over each message in order, and leaves this empty.
    #[inline]
    pub(super) fn open(&mut self, mut receive: impl FnMut(Message)) {
        let mut rest = self.words.as_slice();
        for letter in self.letters.drain(..) {
            receive(match letter {
                Letter::Launch { kernel, config, words, site } => {
                    let (args, later) = rest.split_at(words as usize);
                    rest = later;
                    let op = Op::Launch { kernel, config, args: PackedArgs::from_words(args) };
                    Message::Command(Command { op, site })
                }
                Letter::Command(command) => Message::Command(*command),
                Letter::Fence(number, fence) => Message::Fence(number, fence),
            });
        }
        self.words.clear();
    }
}

/// Asks early for the memory that lies `distance` elements past the end. The issuer's core has read
/// it last, and waiting for it at the next unlock would be a third of a launch's cost.
#[inline]
fn claim_ahead<T>(elements: &[T], distance: usize) {
    let _ahead = elements.as_ptr_range().end.wrapping_add(distance);
    // SAFETY: a prefetch changes nothing that a program can see, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "prefetchw [{0}]",
            "prefetchw [{0} + 64]",
            in(reg) _ahead,
            options(nostack, preserves_flags, readonly)
        );
    }
}
