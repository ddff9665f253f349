//! Trains a small network on several ranks, each with its share of the batch. A layer's gradients
//! are summed over the ranks while the backward pass goes on through the layers before it.
//!
//! Under `torchrun`, or with its variables, each process is one rank. Otherwise the ranks are
//! threads: one for each GPU if there are several, and else four CPU devices.

use std::ops::Range;
use std::thread;

use streamfence::{
    Buffer, Communicator, CommunicatorId, CommunicatorOptions, Device, Kernel, LaunchConfig,
    Reduction, Rendezvous, Result, Stream,
};

/// A layer has `m` inputs and `n` outputs. The last of its `m + 1` rows of weights is the bias.
const SOURCE: &str = r#"
#define INDEX(count) unsigned i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= (count)) return

extern "C" __global__ void forward(float* y, const float* x, const float* w,
                                   unsigned rows, unsigned m, unsigned n) {
    INDEX(rows * n);
    float sum = w[m * n + i % n];
    for (unsigned k = 0; k < m; k++) sum += x[i / n * m + k] * w[k * n + i % n];
    y[i] = tanhf(sum);
}

extern "C" __global__ void miss(float* dy, const float* y, const float* target, unsigned rows) {
    INDEX(rows);
    dy[i] = (y[i] - target[i]) * (1 - y[i] * y[i]);
}

extern "C" __global__ void gradient(float* dw, const float* x, const float* dy,
                                    unsigned rows, unsigned m, unsigned n) {
    INDEX((m + 1) * n);
    float sum = 0;
    for (unsigned r = 0; r < rows; r++) sum += (i / n < m ? x[r * m + i / n] : 1) * dy[r * n + i % n];
    dw[i] = sum;
}

extern "C" __global__ void backward(float* dx, const float* x, const float* dy, const float* w,
                                    unsigned rows, unsigned m, unsigned n) {
    INDEX(rows * m);
    float sum = 0;
    for (unsigned k = 0; k < n; k++) sum += dy[i / m * n + k] * w[i % m * n + k];
    dx[i] = sum * (1 - x[i] * x[i]);
}

extern "C" __global__ void descend(float* w, const float* dw, float rate, unsigned count) {
    INDEX(count);
    w[i] -= rate * dw[i];
}
"#;

const WIDTHS: [usize; 4] = [8, 32, 32, 1];
const LAYERS: usize = WIDTHS.len() - 1;
const BATCH: usize = 128;
const STEPS: usize = 60;
const RATE: f32 = 0.1 / BATCH as f32;

/// Numbers between -1 and 1.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let hash = |i: usize| (0..2).fold(i as u32, |x, _| (x ^ x >> 15).wrapping_mul(0x9e37_79b1));
    (0..len).map(|i| hash(seed << 16 | i) as f32 / 2f32.powi(31) - 1.0).collect()
}

struct Network {
    kernels: Vec<Kernel>,
    compute: Stream,
    exchange: Stream,
    rows: usize,
    targets: Buffer<f32>,
    /// The inputs, then each layer's outputs, and the loss's gradient at each.
    values: Vec<Buffer<f32>>,
    deltas: Vec<Buffer<f32>>,
    weights: Vec<Buffer<f32>>,
    gradients: Vec<Buffer<f32>>,
}

impl Network {
    /// For these rows of the batch. Its weights depend on `seed`.
    fn new(device: &Device, rows: Range<usize>, seed: usize) -> Result<Self> {
        let (module, compute) = (device.compile(SOURCE)?, device.stream()?);
        let names = ["forward", "miss", "gradient", "backward", "descend"];
        let inputs = &noise(0, BATCH * WIDTHS[0])[rows.start * WIDTHS[0]..rows.end * WIDTHS[0]];
        let targets: Vec<_> = inputs.chunks(WIDTHS[0]).map(|x| (x[0] - x[1]).sin() / 2.0).collect();
        let per_row = || WIDTHS.iter().map(|width| compute.zeros(rows.len() * width));
        let mut values = per_row().collect::<Result<Vec<_>>>()?;
        compute.write(&mut values[0], inputs)?;
        let initial = |layer: usize| {
            let (m, n) = (WIDTHS[layer], WIDTHS[layer + 1]);
            let weights = noise(1 + seed * LAYERS + layer, (m + 1) * n);
            compute.upload(&weights.iter().map(|w| w / (m as f32).sqrt()).collect::<Vec<_>>())
        };
        let weights = (0..LAYERS).map(initial).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            kernels: names.map(|name| module.kernel(name)).into_iter().collect::<Result<_>>()?,
            exchange: device.stream()?,
            rows: rows.len(),
            targets: compute.upload(&targets)?,
            values,
            deltas: per_row().collect::<Result<_>>()?,
            gradients: weights.iter().map(|w| compute.zeros(w.len())).collect::<Result<_>>()?,
            weights,
            compute,
        })
    }

    /// No fence joins the two streams: the gradients' buffers order them.
    fn step(&mut self, peers: Option<&Communicator>) -> Result<()> {
        let Self { compute, values, deltas, weights, gradients, .. } = self;
        let [forward, miss, gradient, backward, descend] = &self.kernels[..] else {
            unreachable!()
        };
        let each = |output: &Buffer<f32>| LaunchConfig::linear(output.len());
        let (rows, shape) = (self.rows as u32, |l: usize| (WIDTHS[l] as u32, WIDTHS[l + 1] as u32));
        // SAFETY: the arguments match the kernels, and the buffers have the sizes that they imply.
        unsafe {
            for l in 0..LAYERS {
                let (x, y, (m, n)) = (&values[l], &values[l + 1], shape(l));
                compute.launch(forward, each(y), (y.overwrite(), x, &weights[l], rows, m, n))?;
            }
            let (y, dy) = (&values[LAYERS], &deltas[LAYERS]);
            compute.launch(miss, each(dy), (dy.overwrite(), y, &self.targets, rows))?;
            for l in (0..LAYERS).rev() {
                let (x, dx, dy, (m, n)) = (&values[l], &deltas[l], &deltas[l + 1], shape(l));
                let (w, dw) = (&weights[l], &mut gradients[l]);
                compute.launch(gradient, each(dw), (dw.overwrite(), x, dy, rows, m, n))?;
                if let Some(peers) = peers {
                    peers.all_reduce_in_place(&self.exchange, dw, Reduction::Sum)?;
                }
                if l > 0 {
                    compute.launch(backward, each(dx), (dx.overwrite(), x, dy, w, rows, m, n))?;
                }
            }
            for (w, dw) in weights.iter().zip(gradients).rev() {
                compute.launch(descend, each(w), (w.read_write(), &*dw, RATE, w.len() as u32))?;
            }
        }
        Ok(())
    }

    fn read(&self, buffers: &[Buffer<f32>]) -> Result<Vec<f32>> {
        let each = buffers.iter().map(|buffer| self.compute.download(buffer)?.wait_sync());
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The mean squared error of the last forward pass.
    fn loss(&self) -> Result<f32> {
        let targets = self.compute.download(&self.targets)?.wait_sync()?;
        let outputs = self.read(&self.values[LAYERS..])?;
        let squares = outputs.iter().zip(targets).map(|(y, target)| (y - target).powi(2));
        Ok(squares.sum::<f32>() / self.rows as f32)
    }
}

fn train(peers: Communicator) -> Result<()> {
    let (device, rank, size) = (peers.device().clone(), peers.rank(), peers.size());
    let mut alone = Network::new(&device, 0..BATCH, 0)?;
    alone.step(None)?;
    let first_loss = alone.loss()?;
    (1..STEPS).try_for_each(|_| alone.step(None))?;
    let (expected, last_loss) = (alone.read(&alone.weights)?, alone.loss()?);
    assert!(last_loss < first_loss / 4.0, "the loss went from {first_loss} to {last_loss}");

    let mut own = Network::new(&device, BATCH * rank / size..BATCH * (rank + 1) / size, rank)?;
    peers
        .group(&own.exchange, |all| own.weights.iter_mut().try_for_each(|w| all.broadcast(w, 0)))?;
    (0..STEPS).try_for_each(|_| own.step(Some(&peers)))?;
    let weights = own.read(&own.weights)?;
    peers.close().wait_sync()?;

    // The ranks add the same numbers in another order.
    let errors = weights.iter().zip(&expected).map(|(own, alone)| (own - alone).abs());
    let error = errors.max_by(f32::total_cmp).expect("there are weights");
    assert!(error < 1e-5, "rank {rank}'s weights are {error} from those of a one-rank run");
    println!(
        "rank {rank} of {size} on {}: weights within {error:.1e} of a one-rank run, whose loss fell \
         from {first_loss:.3} to {last_loss:.4}",
        device.info()
    );
    Ok(())
}

fn main() -> Result<()> {
    let options = CommunicatorOptions::default();
    let backend = streamfence::open("auto")?.info().backend.clone();
    if let Some(rendezvous) = Rendezvous::from_env()? {
        let device = streamfence::open(&format!("{backend}:{}", rendezvous.local_rank()))?;
        return train(Communicator::meet(&device, &rendezvous, options)?.wait_sync()?);
    }
    let found = streamfence::devices().into_iter().filter(|info| info.backend == backend);
    let mut specs: Vec<_> = found.map(|info| info.spec()).collect();
    if specs.len() < 2 {
        specs = vec!["cpu".into(); 4];
    }
    let devices = specs.iter().map(|spec| streamfence::open(spec)).collect::<Result<Vec<_>>>()?;
    let id = CommunicatorId::new(&devices[0])?;
    let run = |rank: usize| {
        let joining = Communicator::join(&devices[rank], &id, rank, devices.len(), options.clone());
        train(joining?.wait_sync()?)
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..devices.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("no panic"))
    })
}

#[test]
fn runs() -> Result<()> {
    main()
}
