//! Tries each thing that serving on a GPU needs, the way a server would.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use standfast_control::{DeviceName, GpuInfo, GpuOrder, Limits, Report, WardenOrder};
use standfast_ipc::Hall;
use standfast_sandbox::{DRIVER_PATHS, Profile, Support};

use crate::child::{Child, Event};
use crate::confinement::Confinement;
use crate::estate::Estate;
use crate::gpu::domain::Warden;
use crate::gpu::probe::{self, Survey};
use crate::worker::Family;
use crate::{memory, sizing};

const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Good,
    /// Serving works, but with less.
    Limited,
    Broken,
}

/// Calls `tell` with each subject, its verdict, and what was found. Any verdict but a good one comes with a remedy.
pub fn examine(mut tell: impl FnMut(&str, Verdict, &str)) {
    let mut judge = |subject: &str, otherwise, finding: Result<String>| {
        match &finding {
            Ok(text) => tell(subject, Verdict::Good, text),
            Err(error) => tell(subject, otherwise, &format!("{error:#}")),
        }
        finding.is_ok()
    };
    let available =
        memory::available_bytes().map(|bytes| format!("{} available for models on the CPU", ByteSize(bytes)));
    judge("memory", Verdict::Broken, available);
    judge("sandbox", Verdict::Limited, sandbox(Profile::Cpu));
    let (version, gpus) = match probe::survey() {
        Ok(Survey::Found { cuda_version, gpus }) => (cuda_version, gpus),
        Ok(Survey::NoDriver(message)) => return tell("driver", Verdict::Limited, &message),
        Err(error) => return tell("driver", Verdict::Broken, &format!("{error:#}")),
    };
    judge("driver", Verdict::Broken, Ok(format!("supports CUDA {}.{}", version / 1000, version % 1000 / 10)));
    judge("sandbox on GPUs", Verdict::Limited, sandbox(Profile::Gpu));
    for (name, gpu) in (0..).map(DeviceName::Cuda).zip(&gpus) {
        let described = probe::check(name, gpu)
            .map(|()| format!("{}, compute capability {}.{}", gpu.name, gpu.capability.0, gpu.capability.1));
        if judge(&name.to_string(), Verdict::Broken, described)
            && judge(&format!("{name} memory"), Verdict::Broken, free_memory(gpu))
        {
            let exports = judge(&format!("{name} VMM export"), Verdict::Broken, self_test(gpu));
            let has_mps = judge(&format!("{name} MPS"), Verdict::Limited, mps(gpu));
            if exports {
                judge(&format!("{name} sandbox"), Verdict::Broken, confined_driver(gpu, has_mps));
            }
        }
    }
}

fn sandbox(profile: Profile) -> Result<String> {
    let support = Support::probe();
    if let Some(gap) = support.gap(profile) {
        bail!(gap);
    }
    let landlock = support.landlock_version.map_or("no Landlock".into(), |version| format!("Landlock {version}"));
    let reach = match profile {
        Profile::Cpu => "on the CPU have no files",
        Profile::Gpu => "have only the driver's files",
    };
    Ok(format!("seccomp and {landlock}: executors and loaders {reach}, and no network"))
}

/// What has worked outside the sandbox, again inside it.
fn confined_driver(gpu: &GpuInfo, has_mps: bool) -> Result<String> {
    let remedy = || format!("name the files that the driver lacks in {DRIVER_PATHS}, or serve with --no-sandbox");
    let start = |events: &_| Confinement::default().spawn("gpu", &probe::bare_environment(gpu), events);
    probe::ask_child(&GpuOrder::SelfTest, start).with_context(remedy)?;
    if !has_mps {
        return Ok("the driver works inside it".into());
    }
    Trial::run(gpu, true).with_context(remedy)?;
    Ok("the driver and MPS work inside it".into())
}

fn free_memory(gpu: &GpuInfo) -> Result<String> {
    let usage = probe::measure(gpu)?;
    let (free, total, least) =
        (ByteSize(usage.free_bytes), ByteSize(usage.total_bytes), ByteSize(2 * sizing::CONTEXT_BYTES));
    ensure!(
        free > least,
        "{free} of {total} is free, but a model's two executors alone take {least}; end other programs on this GPU"
    );
    Ok(format!("{free} of {total} is free"))
}

fn self_test(gpu: &GpuInfo) -> Result<String> {
    let tested = probe::ask(&GpuOrder::SelfTest, &probe::bare_environment(gpu));
    tested.map_err(|error| anyhow::anyhow!("{error:#}; update the driver, or use --device cpu"))?;
    Ok("the kernels load, and exported memory can be imported".into())
}

fn mps(gpu: &GpuInfo) -> Result<String> {
    let _first = Trial::run(gpu, false).context("models will take turns on the GPU")?;
    ensure!(
        !gpu.is_exclusive,
        "the compute mode allows one server, so a fault takes the standbys too; set it to DEFAULT with nvidia-smi"
    );
    Trial::run(gpu, false).context("one server works, but not a second, so standbys will run outside MPS")?;
    Ok("two private servers each take a client".into())
}

/// A daemon with one confirmed client.
struct Trial {
    warden: Warden,
    inbox: mpsc::Receiver<Event>,
    client: Option<Child>,
    _logs: tempfile::TempDir,
}

impl Trial {
    fn run(gpu: &GpuInfo, is_confined: bool) -> Result<Self> {
        let ((events, inbox), logs) = (mpsc::channel(), tempfile::tempdir()?);
        // No later keeper could find this warden.
        let limits = Limits { keeper_grace: Duration::ZERO, ..Limits::default() };
        let hall = Arc::new(Hall::open(logs.path())?);
        let family = Family { estate: Estate::default(), events, hall, limits, confinement: Confinement::default() };
        let warden = Warden::start((DeviceName::Auto, gpu), 0, logs.path(), &family)?;
        let mut trial = Self { warden, inbox, client: None, _logs: logs };
        // The inbox ends with the warden only if nothing else can send to it.
        drop(family);
        trial.hear()?;
        let environment = trial.warden.environment(gpu);
        let start = |events: &_| match is_confined {
            true => Confinement::default().spawn("gpu", &environment, events),
            false => Child::spawn("gpu", &environment, events),
        };
        let client = probe::ask_child(&GpuOrder::Measure, start).context("check that no other user runs MPS here")?.2;
        trial.warden.worker.order(&WardenOrder::Confirm { pid: trial.client.insert(client).pid() }, &[]);
        let is_client = matches!(trial.hear()?, Report::Client { server: Some(_), .. });
        ensure!(is_client, "the daemon runs, but gets no client; check that its programs have the driver's version");
        Ok(trial)
    }

    fn hear(&self) -> Result<Report> {
        match self.inbox.recv_timeout(PATIENCE)? {
            Event::Report { report: Report::Failed(error) | Report::Fault { error, .. }, .. } => bail!(error),
            Event::Report { report, .. } => Ok(report),
            _ => bail!("the MPS daemon ended"),
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.client = None;
        self.warden.worker.order(&WardenOrder::Stop { after_fault: false }, &[]);
        while self.hear().is_ok() {}
    }
}
