//! The planner, over whole programs and with no device.

use super::*;

fn member(key: u64, form: Form) -> Member {
    Member { key, form, weight: 1, can_overlap: false }
}

fn nodes(keys: impl IntoIterator<Item = u64>) -> Vec<Member> {
    keys.into_iter().map(|key| member(key, Form::Node)).collect()
}

/// An upload, 30 layers of 9 commands, a last kernel and a download.
fn step(product: Form) -> Vec<Member> {
    let layer =
        (0..9).map(|i| if i % 2 == 1 { member(50, product) } else { member(i, Form::Node) });
    let mut step = nodes([100]);
    step.extend(layer.cycle().take(270));
    step.extend([member(101, Form::Node), member(102, Form::Last)]);
    step
}

fn queue(members: &[Member]) -> Queue<'_> {
    let (stop, branches) = (None, &|_| None);
    Queue { members, stop, has_dense_fences: false, may_grow: false, may_capture: true, branches }
}

/// Carries plans out as the batcher does. A chain stands for the forms that it was built with.
#[derive(Default)]
struct Stream {
    rhythm: Rhythm,
    shapes: Shapes<Vec<Member>>,
    builds: usize,
    /// Nodes that were given another kernel.
    swaps: usize,
}

impl Stream {
    fn send(&mut self, queue: &Queue<'_>) -> Plan {
        let plan = plan(queue, &self.rhythm, &self.shapes).expect("it does not wait");
        let sent = &queue.members[..plan.commands];
        let launches: Vec<_> = sent.iter().copied().filter(|m| m.form != Form::Empty).collect();
        match plan.route {
            Route::Build(purpose, sequence) => {
                let wiring = Wiring::of(sent, (queue.branches)(plan.commands));
                let wiring = wiring.filter(|_| purpose == Purpose::Wired);
                self.shapes.add_wired(purpose, sequence, wiring, launches);
                self.builds += 1;
                return self.send(queue);
            }
            Route::Capture(sequence) if self.shapes.find(sequence).is_none() => {
                self.shapes.add(Purpose::Captured, sequence, launches);
                self.builds += 1;
            }
            Route::Chain(index, _) => {
                let chain = self.shapes.native(index);
                assert_eq!(chain.len(), launches.len());
                for (old, new) in chain.iter().zip(&launches) {
                    let has_cluster = old.form == Form::Cluster || new.form == Form::Cluster;
                    assert!(old.key == new.key || !has_cluster, "a node changed its cluster size");
                    self.swaps += usize::from(old.key != new.key);
                }
                *chain = launches;
            }
            _ => {}
        }
        self.shapes.follow(&plan);
        self.rhythm.follow(&plan);
        sent.iter().for_each(|member| self.rhythm.count(member.key, member.form == Form::Call));
        plan
    }

    fn send_all(&mut self, mut members: &[Member]) -> Vec<Plan> {
        let mut plans = Vec::new();
        while !members.is_empty() {
            let plan = self.send(&queue(members));
            members = &members[plan.commands..];
            plans.push(plan);
        }
        plans
    }

    /// A step that the host waits for.
    fn step(&mut self, members: &[Member]) -> Vec<Plan> {
        self.rhythm.restart(true);
        self.send_all(members)
    }

    fn warmed_up(members: &[Member]) -> Self {
        let mut stream = Self::default();
        (0..40).for_each(|_| drop(stream.step(members)));
        (stream.builds, stream.swaps) = (0, 0);
        stream
    }
}

fn lengths(plans: &[Plan]) -> Vec<usize> {
    plans.iter().map(|plan| plan.commands).collect()
}

#[test]
fn a_short_burst_builds_nothing() {
    let mut stream = Stream::default();
    assert_eq!(lengths(&stream.step(&nodes(0..10))), [1; 10]);
    assert_eq!(stream.builds, 0);
}

#[test]
fn a_burst_that_has_repeated_goes_as_one_chain() {
    for len in [1, 2, 3, 4, 9, 16] {
        let burst = nodes(0..len);
        let mut stream = Stream::default();
        (0..100).for_each(|_| drop(stream.step(&burst)));
        let plans = stream.step(&burst);
        assert_eq!(lengths(&plans), [len as usize]);
        assert!(matches!(plans[0].route, Route::Chain(..)), "{plans:?}");
    }
    let mut stream = Stream::default();
    (0..100).for_each(|round| drop(stream.step(&nodes(0..2 + round % 2))));
    assert_eq!(stream.builds, 0);
}

#[test]
fn a_repeated_step_starts_small_and_keeps_every_kernel_in_its_node() {
    let step = step(Form::Node);
    let mut stream = Stream::warmed_up(&step);
    let plans = stream.step(&step);
    assert_eq!(lengths(&plans), [8, 16, 32, 64, 123, 30]);
    assert!(plans.iter().all(|plan| matches!(plan.route, Route::Chain(..))), "{plans:?}");
    assert_eq!((stream.builds, stream.swaps), (0, 0));
    assert!(plans[4..].iter().all(|plan| !plan.earns), "{plans:?}");
    assert_eq!(plans[0].end, Some(BatchEnd::Start));
    assert_eq!(plans[5].end, Some(BatchEnd::Download));
}

#[test]
fn a_short_run_earns_only_as_a_burst_with_a_launch_and_no_call() {
    let earns = |forms: &[Form], rounds| {
        let members = Vec::from_iter((1..).zip(forms).map(|(key, form)| member(key, *form)));
        let mut stream = Stream::default();
        (0..rounds).for_each(|_| drop(stream.step(&members)));
        stream.step(&members)[0].earns
    };
    use Form::{Call, Empty, Last, Node};
    assert!(earns(&[Node, Node], 2) && earns(&[Node, Empty], 2) && earns(&[Node], 2));
    assert!(!earns(&[Node, Node], 1) && !earns(&[Empty, Empty], 2) && !earns(&[Node, Call], 2));
    assert!(!earns(&[Last], 2));
}

#[test]
fn the_batches_of_a_long_loop_share_their_graphs() {
    for body in [nodes([1]), vec![member(1, Form::Node), member(2, Form::Call)]] {
        let (mut stream, round) = (Stream::default(), body.repeat(1500));
        (0..40).for_each(|_| drop(stream.step(&round)));
        assert!(stream.builds <= 12, "{}", stream.builds);
    }
}

#[test]
fn a_step_with_calls_is_captured_once_it_has_repeated() {
    let step = step(Form::Call);
    let first = Stream::default().step(&step);
    assert_eq!(first[0].route, Route::Calls);
    let mut stream = Stream::warmed_up(&step);
    let plans = stream.step(&step);
    let captured = plans.iter().filter(|plan| matches!(plan.route, Route::Capture(_)));
    assert!(captured.map(|plan| plan.commands).sum::<usize>() > step.len() - SHORTEST, "{plans:?}");
    assert_eq!(stream.builds, 0);

    stream.rhythm.restart(true);
    assert_eq!(stream.send(&Queue { may_capture: false, ..queue(&step) }).route, Route::Calls);
}

#[test]
fn a_capture_needs_both_a_repeat_and_the_credit() {
    let run = |key| [nodes([key; 6]), vec![member(9, Form::Call), member(8, Form::Last)]].concat();
    let mut stream = Stream::default();
    let mut is_captured = |key| matches!(stream.step(&run(key))[0].route, Route::Capture(_));
    assert_eq!([1, 1, 1, 1].map(&mut is_captured), [false, false, false, true]);
    assert_eq!([2, 3, 4, 5, 5].map(is_captured), [false, false, false, false, true]);
}

#[test]
fn a_general_chain_keeps_the_end_of_a_run_that_it_takes_whole() {
    let mut stream = Stream::default();
    stream.shapes.add(Purpose::General, Sequence::of(&nodes(0..4), 0), nodes(0..4));
    let mut first = |keys| {
        let members = nodes(keys);
        stream.rhythm.restart(true);
        let stop = Some((members.len(), BatchEnd::Fence));
        let plan = stream.send(&Queue { stop, ..queue(&members) });
        assert!(matches!(plan.route, Route::Chain(..)), "{plan:?}");
        (plan.commands, plan.end, plan.earns)
    };
    assert_eq!(first(20..25), (4, Some(BatchEnd::NotRepeated), true));
    assert_eq!(first(10..14), (4, Some(BatchEnd::Fence), true));
    assert_eq!(first(10..14), (4, Some(BatchEnd::Fence), true));
}

#[test]
fn only_runs_with_a_call_are_captured() {
    let mut members = step(Form::Call);
    members.splice(100..100, nodes([7; 300]));
    let (mut stream, mut rest) = (Stream::warmed_up(&members), &members[..]);
    for plan in stream.step(&members) {
        let sent = rest.split_off(..plan.commands).unwrap();
        let has_call = sent.iter().any(|member| member.form == Form::Call);
        assert!(has_call || !matches!(plan.route, Route::Capture(_) | Route::Calls));
    }
}

#[test]
fn a_sequence_whose_captures_keep_missing_is_tried_less_and_less() {
    let members = [nodes(0..6), vec![member(9, Form::Call), member(8, Form::Last)]].concat();
    let (mut stream, mut tries) = (Stream::warmed_up(&members), 0);
    for _ in 0..2000 {
        if let Route::Capture(sequence) = stream.step(&members)[0].route {
            tries += 1;
            let index = stream.shapes.find(sequence).unwrap();
            stream.shapes.note_capture(index, false);
        }
    }
    assert!((12..25).contains(&tries), "{tries}");
}

#[test]
fn work_that_never_pauses_lines_up_with_its_period() {
    let mut rng = fastrand::Rng::with_seed(3);
    for period in [1, 6, 7, 100, 273, 1001, 3000] {
        let body = nodes((0..period).map(|i| if i == 0 { 99 } else { rng.u64(..20) }));
        let program = body.repeat(200_000 / period);
        let (mut stream, mut rest) = (Stream::default(), &program[..]);
        // At first the queue runs dry in odd places.
        for _ in 0..20 {
            rest = &rest[stream.send(&queue(&rest[..rng.usize(1..50)])).commands..];
        }
        while rest.len() > 10_000 {
            rest = &rest[stream.send(&queue(rest)).commands..];
        }
        (stream.builds, stream.swaps) = (0, 0);
        while rest.len() > LONGEST {
            let commands = stream.send(&queue(rest)).commands;
            assert!(commands > LONGEST / 2, "a batch of {commands}, at a period of {period}");
            rest = &rest[commands..];
        }
        assert_eq!((stream.builds, stream.swaps), (0, 0), "at a period of {period}");
    }
}

#[test]
fn a_queue_that_runs_dry_disturbs_only_its_own_batch() {
    let step = step(Form::Node);
    let mut stream = Stream::warmed_up(&step);
    stream.rhythm.restart(true);
    stream.send_all(&step[..45]);
    assert!(lengths(&stream.send_all(&step[45..])).ends_with(&[123, 30]));
}

#[test]
fn a_run_that_the_queue_has_cut_short_gets_no_chain_of_its_own() {
    let (members, mut shapes) = (nodes(0..6), Shapes::<()>::default());
    let run = Some(Sequence::of(&members, 0));
    (0..3).for_each(|_| {
        shapes.follow(&Plan { commands: 100, run, earns: true, ..Plan::alone(None) })
    });
    let purpose = |stop| match plan(&Queue { stop, ..queue(&members) }, &Rhythm::default(), &shapes)
    {
        Some(Plan { route: Route::Build(purpose, _), .. }) => purpose,
        other => panic!("{other:?}"),
    };
    assert_eq!(
        [Some((6, BatchEnd::Fence)), None].map(purpose),
        [Purpose::Repeated, Purpose::General]
    );
}

#[test]
fn random_work_goes_in_full_general_chains() {
    let (mut stream, mut rng) = (Stream::default(), fastrand::Rng::with_seed(4));
    let plans = stream.send_all(&nodes((0..20_000).map(|_| rng.u64(..3))));
    assert!(plans.len() < 20_000 / LONGEST + 100, "{}", plans.len());
    assert!(stream.builds <= 6, "{}", stream.builds);
}

#[test]
fn clusters_go_only_in_chains_that_were_built_for_them() {
    let (mut stream, mut rng) = (Stream::default(), fastrand::Rng::with_seed(5));
    let mut random = |len| -> Vec<_> {
        let form = |key| if key < 2 { Form::Cluster } else { Form::Node };
        (0..len).map(|_| rng.u64(..30)).map(|key| member(key, form(key))).collect()
    };
    stream.send_all(&random(5000));
    let body = random(90);
    let plans = stream.send_all(&body.repeat(200));
    let late = &plans[plans.len() - 100..][..50];
    assert!(late.iter().all(|plan| plan.commands == 90), "{late:?}");
    stream.send_all(&random(5000));
}

#[test]
fn a_run_ends_for_the_first_cause_in_it() {
    let mut stream = Stream::warmed_up(&step(Form::Node));
    stream.rhythm.restart(false);
    let ends = |members: &[Member], stop| cut(&Queue { stop, ..queue(members) }, &stream.rhythm);
    let with = |odd: Member| [nodes([1; 10]), vec![odd], nodes([1; 200])].concat();
    let (plain, fence) = (nodes([1; 200]), |at| Some((at, BatchEnd::Fence)));
    assert_eq!(ends(&plain, None), (LONGEST, BatchEnd::Length));
    assert_eq!(ends(&plain, fence(129)), (LONGEST, BatchEnd::Length));
    assert_eq!(ends(&plain, fence(9)), (9, BatchEnd::Fence));
    assert_eq!(ends(&plain[..9], None), (9, BatchEnd::QueueEmpty));
    assert_eq!(ends(&with(member(2, Form::Last)), None), (11, BatchEnd::Download));
    assert_eq!(ends(&with(member(2, Form::Last)), fence(10)), (10, BatchEnd::Fence));
    assert_eq!(ends(&with(member(2, Form::Apart(BatchEnd::Wait))), None), (10, BatchEnd::Wait));
    assert_eq!(ends(&[Member { weight: 9, ..plain[0] }; 99], None), (28, BatchEnd::Length));
    assert_eq!(ends(&[Member { weight: 4, ..plain[0] }; 99], None), (64, BatchEnd::Length));
    stream.rhythm.limit_time_to(8, 8);
    assert_eq!(cut(&queue(&plain), &stream.rhythm), (8, BatchEnd::Time));
}

#[test]
fn only_a_run_that_has_not_reached_its_cut_is_left_to_grow() {
    let (stream, members) = (Stream::default(), nodes(0..20));
    let waits = |len, stop| {
        let queue = Queue { stop, may_grow: true, ..queue(&members[..len]) };
        plan(&queue, &stream.rhythm, &stream.shapes).is_none()
    };
    assert!(waits(5, None));
    assert!(!waits(5, Some((5, BatchEnd::Fence))));
    assert!(!waits(20, None));
}

#[test]
fn declarations_take_no_node() {
    let body = [member(1, Form::Node), member(2, Form::Empty), member(3, Form::Node)];
    let plans = Stream::default().send_all(&body.repeat(2000));
    let plan = plans[plans.len() - 20];
    assert!(matches!(plan.route, Route::Chain(_, Sequence { nodes: 84, .. })), "{plan:?}");
    assert_eq!(plan.commands, 126);
}

#[test]
fn dense_fences_get_a_chain_with_events_unless_a_launch_has_clusters() {
    let (stream, mut members) = (Stream::default(), nodes(0..20));
    let route = |members: &[Member]| {
        let stop = Some((1, BatchEnd::Fence));
        let queue = Queue { stop, has_dense_fences: true, ..queue(members) };
        let plan = plan(&queue, &stream.rhythm, &stream.shapes).unwrap();
        (plan.route, plan.commands)
    };
    assert_eq!(route(&members), (Route::Fenced, FENCED_LENGTH));
    members[15].form = Form::Cluster;
    assert_eq!(route(&members), (Route::Alone, 1));
}

#[test]
fn a_refusal_pauses_batching_for_a_while() {
    let mut stream = Stream::warmed_up(&step(Form::Node));
    stream.shapes.pause();
    let plans = stream.send_all(&nodes([1; 6000]));
    assert_eq!(lengths(&plans[..4096]), [1; 4096]);
    assert!(plans.len() < 4200, "{}", plans.len());
}

#[test]
fn the_graphs_that_went_unused_longest_make_way() {
    let mut shapes = Shapes::default();
    let sequence = |key| Sequence::of(&nodes([key; LONGEST]), 0);
    (0..64).for_each(|key| assert!(shapes.add(Purpose::Repeated, sequence(key), key).is_empty()));
    shapes.follow(&Plan { route: Route::Chain(0, sequence(0)), ..Plan::alone(None) });
    assert_eq!(shapes.add(Purpose::Repeated, sequence(64), 64), [1]);
}

/// Sends one burst, in which each node writes the buffer of that number. Gives its chain's wiring.
fn wiring_of_burst(stream: &mut Stream, members: &[Member], buffers: &[u64]) -> Option<Wiring> {
    let touch = |(node, &at)| Touch { node, bytes: at..at + 1, writes: true };
    let branches = &|len| branches(len, buffers[..len].iter().enumerate().map(touch).collect());
    stream.rhythm.restart(true);
    let first = stream.send(&Queue { branches, ..queue(members) });
    let wiring = match first.route {
        Route::Chain(..) => stream.shapes.wired(stream.shapes.len() - 1).1.cloned(),
        _ => None,
    };
    stream.send_all(&members[first.commands..]);
    wiring
}

#[test]
fn a_branched_chain_holds_only_runs_with_the_same_conflicts() {
    let (members, stream) = (nodes(0..8), &mut Stream::default());
    let mut settled = |buffers: [u64; 8]| {
        let first = wiring_of_burst(stream, &members, &buffers);
        let last = (0..100).map(|_| wiring_of_burst(stream, &members, &buffers)).last();
        (first, last.flatten())
    };
    let (_, four) = settled([0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(four.clone().unwrap().branches.unwrap(), [0, 0, 0, 0, 1, 2, 4, 8]);
    assert_eq!(settled([5; 8]), (None, None));
    let (first, two) = settled([0, 1, 0, 1, 0, 1, 0, 1]);
    assert_eq!((first, two.unwrap().branches.unwrap()), (None, vec![0, 0, 1, 2, 4, 8, 16, 32]));
    // Other addresses with the same conflicts fit at once.
    assert_eq!(settled([9, 7, 8, 6, 9, 7, 8, 6]), (four.clone(), four));
}

#[test]
fn a_run_keeps_its_plain_chain_until_the_overlapping_one_is_paid_for() {
    let mut members = step(Form::Node);
    members.insert(3, member(7, Form::Empty));
    let mut stream = Stream::warmed_up(&members);
    members[2..].iter_mut().for_each(|member| member.can_overlap = true);
    for _ in 0..20 {
        let plans = stream.step(&members);
        assert!(plans.iter().all(|plan| matches!(plan.route, Route::Chain(..))), "{plans:?}");
    }
    assert_eq!((stream.builds, stream.swaps), (6, 0));
    let first = stream.shapes.len() - 6;
    let wiring = stream.shapes.wired(first).1.unwrap();
    assert_eq!(Vec::from_iter((0..8).filter(|node| wiring.overlaps(*node))), [2, 3, 4, 5, 6]);
}

#[test]
fn a_kernel_between_plain_ones_has_nothing_to_overlap_and_calls_are_never_wired() {
    let mut members = nodes(0..8);
    (members[3].can_overlap, members[5].can_overlap) = (true, true);
    assert_eq!(Wiring::of(&members, None), None);
    let mut members = step(Form::Call);
    let mut stream = Stream::warmed_up(&members);
    members.iter_mut().for_each(|member| member.can_overlap = member.form == Form::Node);
    let plans = (0..20).map(|_| stream.step(&members)).last().unwrap();
    assert!(plans[..10].iter().all(|plan| matches!(plan.route, Route::Capture(_))), "{plans:?}");
    assert_eq!(stream.builds, 0);
}

#[test]
fn wirings_that_differ_anywhere_are_different_runs() {
    let sequence = Sequence::of(&nodes(0..128), 0);
    let with = |overlapping, branches| sequence.with(&Wiring { overlapping, branches });
    let all = [sequence, with(3, None), with(3 | 1 << 100, None), with(3, Some(vec![0, 0]))];
    assert!((1..4).all(|index| !all[..index].contains(&all[index])));
}

#[test]
fn a_run_whose_wiring_never_repeats_gets_a_plain_chain_of_its_own() {
    let (members, stream) = (nodes(0..14), &mut Stream::default());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        wiring_of_burst(stream, &members, &[(); 14].map(|()| rng.u64(..5)));
    }
    assert!(stream.shapes.find(Sequence::of(&members, 0)).is_some());
}

#[test]
fn in_branches_a_node_overlaps_with_those_that_it_has_an_edge_to() {
    let mut members = nodes(0..12);
    [0, 1, 2, 4, 7, 8].into_iter().for_each(|node| members[node].can_overlap = true);
    let touch =
        |node: usize| Touch { node, bytes: node as u64 % 4..node as u64 % 4 + 1, writes: true };
    let wiring = Wiring::of(&members, branches(12, (0..12).map(touch).collect())).unwrap();
    assert_eq!(Vec::from_iter(indices(wiring.overlapping)), [0, 4, 8]);
}
