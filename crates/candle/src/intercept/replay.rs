//! Products as the launches that cuBLAS made when they last came with the same arguments.
//!
//! cuBLAS takes the host far longer than a launch does. So a product is captured once, and its
//! kernels are then launched with the captured arguments, just as a graph's replay would.
//!
//! # Safety
//!
//! Each handle here is one that the driver has just given, or one that is never destroyed.
#![allow(unsafe_op_in_unsafe_fn)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;
use std::{mem, slice};

use rustc_hash::FxHashMap;
use streamfence_core::LaunchConfig;

use super::Session;
use super::kernels::parameters;
use super::real::real;
use crate::translate::{Handle, Launch, SUCCESS, Status};

/// A capture costs about what this many replays save. A new product is captured while the replays
/// so far pay for that, with an advance for a model's first steps.
const PRICE: u64 = 3;
const MOST_CREDIT: u64 = 2048 * PRICE;
/// With no credit, it must show that it lasts, by coming again after so many other products.
const AGE: u64 = 512;
const MOST_KNOWN: usize = 1 << 13;
const MOST_NODES: usize = 4;

/// Why a product cannot be replayed.
type Refusal = &'static str;
pub(super) type Launches = Arc<[Launch]>;

/// What is known of one queue's products.
pub(super) struct Replays<K> {
    known: FxHashMap<K, Known>,
    products: u64,
    /// What captures have cost, and replays have not yet paid back.
    debt: u64,
    pub(super) captured: u64,
    pub(super) replayed: u64,
    pub(super) refusals: BTreeMap<Refusal, u64>,
}

enum Known {
    Since(u64),
    Launches(Launches),
    Refused,
}

impl<K> Default for Replays<K> {
    fn default() -> Self {
        let (known, products, debt, captured, replayed, refusals) = Default::default();
        Self { known, products, debt, captured, replayed, refusals }
    }
}

impl<K: Hash + Eq> Replays<K> {
    /// Takes in a product, and gives its launches if it is worth capturing.
    pub(super) fn find(
        &mut self,
        product: K,
        capture: impl FnOnce() -> Result<Launches, Refusal>,
    ) -> Option<Launches> {
        self.products += 1;
        if self.known.len() >= MOST_KNOWN {
            self.known.retain(|_, known| !matches!(known, Known::Since(_)));
            if self.known.len() >= MOST_KNOWN / 2 {
                self.known.clear();
            }
        }
        let known = self.known.entry(product).or_insert(Known::Since(self.products));
        let has_credit = self.debt + PRICE <= MOST_CREDIT;
        if matches!(known, Known::Since(first) if has_credit || self.products - *first >= AGE) {
            self.debt = MOST_CREDIT.min(self.debt + PRICE);
            let captured = capture().inspect_err(|why| *self.refusals.entry(why).or_default() += 1);
            self.captured += 1;
            *known = captured.map_or(Known::Refused, Known::Launches);
        } else if matches!(known, Known::Launches(_)) {
            self.debt = self.debt.saturating_sub(1);
        }
        let Known::Launches(launches) = known else { return None };
        self.replayed += 1;
        Some(Arc::clone(launches))
    }
}

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelNode {
    function: Handle,
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared: c_uint,
    arguments: *const *const u8,
    extra: *const *const u8,
    kernel: Handle,
    context: Handle,
}

pub(super) fn ok(status: Status, refusal: Refusal) -> Result<(), Refusal> {
    if status == SUCCESS { Ok(()) } else { Err(refusal) }
}

impl Session {
    /// The launches that `queue` makes on the stream, which is the caller's alone. None of them runs.
    pub(super) unsafe fn capture(
        &self,
        stream: Handle,
        queue: impl FnOnce() -> Status,
    ) -> Result<Launches, Refusal> {
        const RELAXED: c_int = 2;
        let mut graph: Handle = 0;
        ok(real!(cuStreamBeginCapture_v2(stream, RELAXED)), "no capture")?;
        let queued = queue();
        ok(real!(cuStreamEndCapture(stream, &raw mut graph)), "a broken capture")?;
        let launches = ok(queued, "an error")
            .and_then(|()| chain(graph)?.into_iter().map(|node| self.launch_of(node)).collect());
        real!(cuGraphDestroy(graph));
        launches
    }

    unsafe fn launch_of(&self, node: Handle) -> Result<Launch, Refusal> {
        const COOPERATIVE: c_int = 2;
        const CLUSTER: c_int = 4;
        let (mut kind, mut launch): (c_int, KernelNode) = (-1, mem::zeroed());
        real!(cuGraphNodeGetType(node, &raw mut kind));
        ok(kind, "more than kernels")?;
        ok(real!(cuGraphKernelNodeGetParams_v2(node, &raw mut launch)), "an unknown node")?;
        if launch.function == 0 {
            let found = real!(cuKernelGetFunction(&raw mut launch.function, launch.kernel));
            ok(found, "an unknown node")?;
        }
        let attribute = |which: c_int| {
            // The value is a union of 64 bytes, which begins with these integers.
            let mut value = [0u64; 8];
            let status = real!(cuGraphKernelNodeGetAttribute(node, which, &raw mut value));
            ok(status, "an unknown node").map(|()| value.as_ptr().cast::<[c_uint; 3]>().read())
        };
        let mut config = LaunchConfig::new(launch.grid, launch.block);
        config.shared_bytes = launch.shared as usize;
        config.cluster = Some(attribute(CLUSTER)?).filter(|size| size.iter().any(|side| *side > 1));
        ok(attribute(COOPERATIVE)?[0] as Status, "a cooperative kernel")?;

        let function = self.kernels.function(&self.translator.device, launch.function);
        let function = function.ok_or("an unknown kernel")?;
        let values = if launch.arguments.is_null() {
            let packed = packed_arguments(launch.extra).ok_or("unknown arguments")?;
            unpack(packed, &parameters(launch.function).ok_or("unknown arguments")?)?
        } else {
            let value = |(index, size): (usize, &usize)| {
                slice::from_raw_parts(*launch.arguments.add(index), *size).to_vec()
            };
            function.sizes.iter().enumerate().map(value).collect()
        };
        Ok(Launch { kernel: function.kernel.clone(), config, values })
    }
}

/// The one buffer of arguments that a launch's `extra` list names, if that is all it names.
unsafe fn packed_arguments<'a>(mut extra: *const *const u8) -> Option<&'a [u8]> {
    const END: usize = 0;
    const BUFFER: usize = 1;
    const SIZE: usize = 2;
    let (mut buffer, mut size) = (None, None);
    loop {
        match extra.as_ref()?.addr() {
            END => return Some(slice::from_raw_parts(buffer?, size?)),
            BUFFER => buffer = Some(*extra.add(1)).filter(|buffer| !buffer.is_null()),
            SIZE => size = (*extra.add(1)).cast::<usize>().as_ref().copied(),
            _ => return None,
        }
        extra = extra.add(2);
    }
}

/// Each parameter's value. The buffer must end with the last one, or the kernel may read more than
/// a launch of these would pass.
fn unpack(packed: &[u8], parameters: &[Range<usize>]) -> Result<Vec<Vec<u8>>, Refusal> {
    if parameters.last().map(|last| last.end) != Some(packed.len()) {
        return Err("arguments of another size");
    }
    let value = |place: &Range<usize>| Some(packed.get(place.clone())?.to_vec());
    parameters.iter().map(value).collect::<Option<_>>().ok_or("arguments of another size")
}

/// The graph's nodes, if each of them follows the one before.
unsafe fn chain(graph: Handle) -> Result<Vec<Handle>, Refusal> {
    const ODD: Refusal = "no short chain";
    let (mut nodes, mut count) = (vec![0; MOST_NODES + 1], MOST_NODES + 1);
    ok(real!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count)), ODD)?;
    if !(1..=MOST_NODES).contains(&count) {
        return Err(ODD);
    }
    nodes.truncate(count);
    for pair in nodes.windows(2) {
        // Whatever the edge's kind, a stream's order is at least as strict.
        let (mut earlier, mut kinds, mut count): (Handle, u64, usize) = (0, 0, 1);
        let (to, data) = (&raw mut earlier, &raw mut kinds);
        ok(real!(cuGraphNodeGetDependencies_v2(pair[1], to, data, &raw mut count)), ODD)?;
        if earlier != pair[0] {
            return Err(ODD);
        }
    }
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(replays: &mut Replays<(u64, u64)>, product: (u64, u64)) -> bool {
        replays.find(product, || Ok(Arc::new([]))).is_some()
    }

    #[test]
    fn a_models_products_are_captured_once_each_however_long_its_cache_grows() {
        let mut replays = Replays::default();
        for step in 1..=3000 {
            for layer in 0..10 {
                assert!(find(&mut replays, (0, layer)) && find(&mut replays, (step, 0)));
            }
        }
        assert_eq!(replays.captured, 10 + 3000);
    }

    #[test]
    fn products_that_never_repeat_stop_being_captured_until_some_do() {
        let mut replays = Replays::default();
        (0..20_000).for_each(|index| _ = find(&mut replays, (1, index)));
        assert!(replays.captured == MOST_CREDIT / PRICE && replays.known.len() <= MOST_KNOWN);
        assert_eq!((0..1000).position(|_| find(&mut replays, (0, 0))), Some(AGE as usize));
    }

    #[test]
    fn packed_arguments_are_split_only_if_they_are_exactly_the_parameters() {
        let (bytes, size, key) = ([1u8, 0, 2, 3], 4usize, std::ptr::without_provenance);
        let extra = [key(2), (&raw const size).cast(), key(1), bytes.as_ptr(), key(0)];
        // SAFETY: each list is null, or is a launch's `extra` as far as it is read.
        unsafe {
            assert_eq!(packed_arguments(extra.as_ptr()), Some(&bytes[..]));
            for odd in [extra[2..].as_ptr(), [key(3)].as_ptr(), std::ptr::null()] {
                assert_eq!(packed_arguments(odd), None);
            }
        }
        assert_eq!(unpack(&bytes, &[0..1, 2..4]), Ok(vec![vec![1], vec![2, 3]]));
        assert!(unpack(&bytes, &[0..1, 2..3]).is_err() && unpack(&bytes, &[0..1, 2..5]).is_err());
    }

    #[test]
    fn a_product_that_cannot_be_replayed_is_tried_once() {
        let mut replays = Replays::default();
        (0..3).for_each(|_| assert!(replays.find(7, || Err("odd")).is_none()));
        assert_eq!(replays.refusals["odd"], 1);
    }
}
