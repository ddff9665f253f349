//! Another process, which does as it is told: a command goes in on each line, and an answer comes out.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Child, ChildStdin, ChildStdout, Stdio};

use streamfence_core::{Export, ExportHandle, Signal};

use super::prelude::*;
use crate::harness::Errand;

pub(crate) const ERRANDS: &[(&str, Errand)] = &[("partner", obey)];

/// Sets an answer apart from whatever the driver prints.
const MARK: &str = "partner: ";

/// Killed when dropped.
pub(crate) struct Partner {
    process: Child,
    commands: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Partner {
    pub(crate) fn start(cx: &Context) -> Outcome<Self> {
        let mut process =
            cx.errand("partner")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (commands, answers) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        Ok(Self { process, commands, answers: BufReader::new(answers) })
    }

    /// See [`State::obey`] for the commands.
    pub(crate) fn ask(&mut self, command: &str) -> String {
        writeln!(self.commands, "{command}").expect("the partner should be listening");
        let mut lines = (&mut self.answers).lines().map_while(io::Result::ok);
        let answer = lines.find_map(|line| line.strip_prefix(MARK).map(str::to_owned));
        answer.unwrap_or_else(|| panic!("the partner ended at `{command}`"))
    }

    #[track_caller]
    pub(crate) fn tell(&mut self, command: &str) {
        assert_eq!(self.ask(command), "", "the partner failed at `{command}`");
    }

    #[track_caller]
    pub(crate) fn import(&mut self, command: &str, export: &Export) {
        self.tell(&format!("{command} {}", export.handle()));
    }

    #[track_caller]
    pub(crate) fn export(&mut self, command: &str) -> ExportHandle {
        let answer = self.ask(command);
        answer.parse().unwrap_or_else(|_| panic!("the partner failed at `{command}`: {answer}"))
    }

    #[track_caller]
    pub(crate) fn fence(&mut self, command: &str) -> Result<Fence> {
        Fence::import(&self.export(command), patience())
    }

    pub(crate) fn signal(&self, signal: libc::c_int) {
        let id = self.process.id() as libc::pid_t;
        // SAFETY: these take plain numbers, and the process is our child, not yet reaped.
        unsafe {
            assert_eq!(libc::kill(id, signal), 0);
            if signal == libc::SIGSTOP {
                assert_eq!(libc::waitpid(id, &mut 0, libc::WUNTRACED), id);
            }
        }
    }

    /// Returns when the process has gone.
    pub(crate) fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.kill();
    }
}

#[derive(Default)]
struct State {
    /// Opened at first need, since starting a driver is slow.
    device: Option<(Rig, Stream)>,
    buffer: Option<Buffer<u32>>,
    gate: Option<Gate>,
    signals: Vec<Signal>,
    exports: Vec<Export>,
}

fn obey(cx: &'static Context) -> Outcome {
    // Rust programs ignore this signal, and the library must not rely on that.
    // SAFETY: no handler is involved.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let mut state = State::default();
    for line in io::stdin().lines() {
        let line = line?;
        let (command, argument) = line.split_once(' ').unwrap_or((&line, ""));
        let answer = state.obey(cx, command, argument).unwrap_or_else(|error| format!("{error:?}"));
        println!("\n{MARK}{answer}");
    }
    Ok(())
}

impl State {
    fn obey(&mut self, cx: &Context, command: &str, argument: &str) -> Result<String> {
        match command {
            "manual" => {
                let (signal, fence) = Fence::manual();
                self.signals.push(signal);
                return Ok(self.keep(fence.export()?));
            }
            "complete" => self.signals.drain(..).for_each(Signal::complete),
            "complete-and-exit" => {
                let exports = std::mem::take(&mut self.exports);
                let first = Fence::import(exports[0].handle(), patience())?;
                let signals = std::mem::take(&mut self.signals);
                println!("\n{MARK}");
                thread::spawn(move || signals.into_iter().for_each(Signal::complete));
                while !first.is_complete()? {}
                process::exit(0);
            }
            "glance" => drop(Fence::import(&argument.parse()?, MOMENT)?),
            "withdraw" => self.exports.clear(),
            "drop" => self.buffer = None,
            "open" => self.gate = None,
            // SAFETY: the child makes only system calls. It ends when the test closes its input.
            "fork" => unsafe {
                if libc::fork() == 0 {
                    libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            },
            "become" => {
                // SAFETY: the call takes a plain number.
                if unsafe { libc::seteuid(argument.parse().unwrap()) } != 0 {
                    return Ok(io::Error::last_os_error().to_string());
                }
            }
            _ => return self.obey_on_device(cx, command, argument),
        }
        Ok(String::new())
    }

    fn obey_on_device(&mut self, cx: &Context, command: &str, argument: &str) -> Result<String> {
        let (rig, stream) = self.device.get_or_insert_with(|| {
            let rig = cx.open().expect("the partner's device should open");
            let [stream] = rig.streams();
            (rig, stream)
        });
        match command {
            "share" => {
                let buffer = self.buffer.insert(stream.alloc_shared(LEN)?);
                stream.fill(buffer, argument.parse().unwrap())?;
                stream.synchronize()?;
                let export = buffer.export()?;
                return Ok(self.keep(export));
            }
            "fence" => {
                let export = stream.fence().export()?;
                return Ok(self.keep(export));
            }
            "map" => self.buffer = Some(rig.device.import_buffer(&argument.parse()?, patience())?),
            "wait" => Fence::import(&argument.parse()?, patience())?.wait_async(stream)?,
            "step" => rig.step(stream, self.buffer.as_mut().unwrap(), argument.parse().unwrap())?,
            "read" => return Ok(format!("{:?}", read(stream, self.buffer.as_ref().unwrap())?)),
            "hold" => {
                let hold = if argument == "Host" { Hold::Host } else { Hold::Device };
                self.gate = Some(rig.gate(stream, hold)?);
            }
            // Until `complete`, its server does not find out that work has ended.
            "deafen" => {
                let (signal, fence) = Fence::manual();
                self.signals.push(signal);
                let call =
                    if argument == "sleeper" { Call::SynchronizeEvent } else { Call::QueryEvent };
                rig.probe.stall_next(call, fence);
            }
            "new-stream" => *stream = rig.device.stream()?,
            "fault" => rig.fault(stream)?,
            "refuse-events" => {
                rig.probe.fail(Call::CreateSharedEvent, 0..1, Error::new(ErrorKind::Driver, "no"));
            }
            "refuse-launches" => {
                let refusal = Error::new(ErrorKind::Driver, "the driver says no");
                rig.probe.fail(Call::Launch, .., refusal.with_native_code(999));
            }
            _ => panic!("no command is named `{command}`"),
        }
        Ok(String::new())
    }

    fn keep(&mut self, export: Export) -> String {
        let text = export.handle().to_string();
        self.exports.push(export);
        text
    }
}
