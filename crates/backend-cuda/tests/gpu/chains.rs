//! Many young chains at once, whose nodes take every kind of launch while they are in flight.

use std::ptr::NonNull;
use std::thread;

use super::*;

const SOURCE: &str = r#"
template <int N> struct Words { unsigned all[N]; };
#define KERNEL(name, N, value) \
    extern "C" __global__ void name(unsigned* x, Words<N> words) { \
        extern __shared__ volatile unsigned shared[]; \
        volatile unsigned stack[256]; \
        const unsigned k = words.all[N - 1]; \
        if (blockIdx.x == 0 && threadIdx.x == 0) *x = *x * 3 + (value); \
    }
KERNEL(small, 1, k)
KERNEL(shares, 1, (shared[9000] = k, shared[9000]))
KERNEL(stacks, 1, (stack[k % 256] = k, stack[k % 256]))
KERNEL(medium, 16, k)
KERNEL(large, 128, k)
KERNEL(huge, 512, k)
"#;
/// Each one's name, words of arguments and bytes of shared memory.
const KERNELS: [(&str, usize, usize); 6] = [
    ("small", 1, 0),
    ("shares", 1, 40_000),
    ("stacks", 1, 0),
    ("medium", 16, 0),
    ("large", 128, 0),
    ("huge", 512, 0),
];
const NODES: usize = 8;

/// Builds chains of the first kernel, and gives a few nodes another in each launch. Every other
/// thread's chains have an event behind each node.
unsafe fn churn(cuda: &CudaBackend, kernels: [RawKernel; 6], host: NonNull<u8>, seed: u32) {
    let (chains, word) = (cuda.chains().unwrap(), cuda.allocate(4).unwrap());
    let (stream, mut k) = (cuda.create_stream(&Default::default()).unwrap(), seed);
    let (reader, first) = (cuda.create_stream(&Default::default()).unwrap(), args(word, 0));
    let events = [(); NODES].map(|()| cuda.create_event(EventKind::Polled).unwrap());
    for _ in 0..400 {
        let mut expected = 1u32;
        unsafe {
            cuda.fill(stream, word, Pattern::U32(expected), 1).unwrap();
            let nodes = [Launch::new(kernels[0], ONE, &first); NODES];
            let chain = match seed % 2 {
                0 => chains.create_chain(&nodes).unwrap(),
                _ => chains.create_chain_with_events(&nodes, &events).unwrap().unwrap(),
            };
            for node in (0..NODES).cycle().take(24 * NODES) {
                k = k.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let which = Some(k as usize >> 27).filter(|it| *it < KERNELS.len()).unwrap_or(0);
                let (_, words, shared) = KERNELS[which];
                let mut list = PackedArgs::new();
                list.push(&word.0.to_ne_bytes());
                list.push(&k.to_ne_bytes().repeat(words));
                let config = LaunchConfig::new([1 + which as u32, 1, 1], [1 << which, 1, 1]);
                let launch = Launch::new(kernels[which], config.shared_bytes(shared), &list);
                chains.rewrite_node(chain, node, launch).unwrap();
                expected = expected.wrapping_mul(3).wrapping_add(k);
                if node == NODES - 1 {
                    chains.launch_chain(stream, chain).unwrap();
                }
            }
            // Such a chain's last event must follow its latest launch.
            cuda.synchronize_event(events[NODES - 1]).unwrap();
            let stream = if seed.is_multiple_of(2) { stream } else { reader };
            cuda.download(stream, host, word, 4).unwrap();
            cuda.synchronize_stream(stream).unwrap();
            assert_eq!(host.cast::<u32>().read(), expected);
            chains.destroy_chain(chain).unwrap();
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_node_that_takes_a_larger_launch_harms_no_other_stream() {
    on_gpu(|gpu| {
        let cubin = gpu.cuda.compile(SOURCE, &Default::default()).unwrap();
        let (cuda, kernels) = (&gpu.cuda, KERNELS.map(|(name, ..)| gpu.kernel(&cubin, name)));
        thread::scope(|scope| {
            for seed in 0..16 {
                scope.spawn(move || unsafe {
                    churn(cuda, kernels, cuda.allocate_pinned(4).unwrap(), seed);
                });
            }
        });
    });
}
