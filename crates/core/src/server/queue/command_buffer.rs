//! What a stream's submitters have left for its issuer.
//!
//! The issuer collects it all at once, by swapping it for an empty one. So a burst of launches moves
//! between cores as a few dense runs of memory, and in a steady state nothing is allocated.

use std::iter;

use crate::backend::{PackedArgs, RawKernel};
use crate::server::commands::launch::KernelLaunch;
use crate::server::commands::{Command, Operands};
use crate::util::error::Site;
use crate::{Fence, LaunchConfig};

#[expect(clippy::large_enum_variant, reason = "it is only passed, and never stored")]
pub(crate) enum Entry {
    Command(Command),
    /// Asks that the fence resolve when the commands up to this number are done. It needs no room.
    Fence(u64, Fence),
}

/// An entry as it is stored. Plain launches are the many, so the rest make way for them.
enum Stored {
    Launch {
        kernel: RawKernel,
        shape: [[u32; 3]; 2],
        shared_bytes: usize,
        words: u32,
        site: Site,
    },
    /// The next of the buffer's `commands`.
    Command,
    Fence(u64, Fence),
}

#[derive(Default)]
pub(crate) struct CommandBuffer {
    entries: Vec<Stored>,
    /// The launches' arguments, one after another.
    words: Vec<u64>,
    commands: Vec<Command>,
}

impl CommandBuffer {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub(super) fn add_launch(
        &mut self,
        kernel: RawKernel,
        config: &LaunchConfig,
        args: &PackedArgs,
        site: Site,
    ) {
        let LaunchConfig {
            grid,
            block,
            shared_bytes,
            cluster: None,
            cooperative: false,
            overlap: false,
        } = *config
        else {
            return self.add_unusual_launch(kernel, config, args, site);
        };
        let (shape, words) = ([grid, block], args.words().len() as u32);
        self.words.extend_from_slice(args.words());
        // Unlike `push`, this builds it in place.
        self.entries.extend(iter::once_with(|| Stored::Launch {
            kernel,
            shape,
            shared_bytes,
            words,
            site,
        }));
        // The issuer's core had this memory last. Asking early saves a fifth of a launch's cost.
        prefetch(self.entries.as_ptr_range().end.wrapping_add(6));
        let ahead = self.words.as_ptr_range().end.wrapping_add(32.max(2 * words as usize));
        (0..words as usize).step_by(16).for_each(|word| prefetch(ahead.wrapping_add(word)));
    }

    #[inline(never)]
    fn add_unusual_launch(
        &mut self,
        kernel: RawKernel,
        config: &LaunchConfig,
        args: &PackedArgs,
        site: Site,
    ) {
        self.add(launch_entry(kernel, *config, args.words(), site));
    }

    pub(super) fn add(&mut self, entry: Entry) {
        self.entries.push(match entry {
            Entry::Command(command) => {
                self.commands.push(command);
                Stored::Command
            }
            Entry::Fence(number, fence) => Stored::Fence(number, fence),
        });
    }

    pub(crate) fn trim(&mut self) {
        self.entries.shrink_to_fit();
        self.words.shrink_to_fit();
        self.commands.shrink_to_fit();
    }

    /// Hands over each entry in order, and leaves this empty.
    #[inline]
    pub(crate) fn drain(&mut self, mut receive: impl FnMut(Entry)) {
        let (mut rest, mut commands) = (self.words.as_slice(), self.commands.drain(..));
        for stored in self.entries.drain(..) {
            receive(match stored {
                Stored::Launch { kernel, shape: [grid, block], shared_bytes, words, site } => {
                    let (args, later) = rest.split_at(words as usize);
                    rest = later;
                    let config = LaunchConfig { shared_bytes, ..LaunchConfig::new(grid, block) };
                    launch_entry(kernel, config, args, site)
                }
                Stored::Command => Entry::Command(commands.next().expect("`add` stores both")),
                Stored::Fence(number, fence) => Entry::Fence(number, fence),
            });
        }
        self.words.clear();
    }
}

#[inline]
fn launch_entry(kernel: RawKernel, config: LaunchConfig, args: &[u64], site: Site) -> Entry {
    let operands = Operands::of_launch(PackedArgs::from_words(args));
    Entry::Command(Command { op: KernelLaunch { kernel, config }.into(), operands, site })
}

/// Starts fetching two cache lines, to be written. Any address will do.
#[inline]
fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}
