//! What a stream's submitters have left for its issuer.
//!
//! The issuer collects it all at once, by swapping it for an empty one. So a burst of launches moves
//! between cores as a few dense runs of memory, and in a steady state nothing is allocated.

use std::collections::VecDeque;

use crate::backend::{PackedArgs, RawKernel};
use crate::server::commands::launch::KernelLaunch;
use crate::server::commands::{Command, Operands};
use crate::util::error::Site;
use crate::{Fence, LaunchConfig};

/// Plain launches are the many, so the rest make way for them.
enum Entry {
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
    entries: Vec<Entry>,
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
        site: &Site,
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
        self.entries.reserve(1);
        let place = &mut self.entries.spare_capacity_mut()[0];
        place.write(Entry::Launch { kernel, shape, shared_bytes, words, site: site.clone() });
        // SAFETY: the next entry has just been written.
        unsafe { self.entries.set_len(self.entries.len() + 1) };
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
        site: &Site,
    ) {
        let op = KernelLaunch { kernel, config: *config }.into();
        let operands = Operands::of_launch(args.clone());
        self.add_command(Command { op, operands, site: site.clone() });
    }

    #[inline]
    pub(super) fn add_command(&mut self, command: Command) {
        self.commands.push(command);
        self.entries.push(Entry::Command);
    }

    /// Asks that the fence resolve when the commands up to this number are done. It needs no room.
    pub(super) fn add_fence(&mut self, number: u64, fence: Fence) {
        self.entries.push(Entry::Fence(number, fence));
    }

    pub(crate) fn trim(&mut self) {
        self.entries.shrink_to_fit();
        self.words.shrink_to_fit();
        self.commands.shrink_to_fit();
    }

    /// Appends its commands to a queue, hands over its fences, and leaves this empty.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        queue: &mut VecDeque<Command>,
        mut take_fence: impl FnMut(u64, Fence),
    ) {
        let (mut rest, mut commands) = (self.words.as_slice(), self.commands.drain(..));
        for entry in self.entries.drain(..) {
            match entry {
                Entry::Launch { kernel, shape: [grid, block], shared_bytes, words, site } => {
                    let (args, later) = rest.split_at(words as usize);
                    rest = later;
                    let config = LaunchConfig { shared_bytes, ..LaunchConfig::new(grid, block) };
                    let op = KernelLaunch { kernel, config }.into();
                    // A command is large, so it gets its arguments once it is in its place.
                    queue.push_back(Command { op, operands: Operands::default(), site });
                    queue.back_mut().expect("it has one").operands.append(args);
                }
                Entry::Command => queue.push_back(commands.next().expect("each entry has one")),
                Entry::Fence(number, fence) => take_fence(number, fence),
            }
        }
        self.words.clear();
    }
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
