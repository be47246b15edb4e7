//! Signals, forks and CPU time, for the scenario's own processes.

use std::time::Duration;
use std::{fs, io, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A rank's process, or a child of one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Process(i32);

impl Process {
    pub fn this() -> Self {
        Self(rustix::process::getpid().as_raw_pid())
    }

    /// Sends SIGKILL, and returns once the process has died.
    pub fn kill(self) {
        kill_process(self.pid(), Signal::KILL).unwrap();
        self.wait_for_exit();
    }

    /// Sends SIGSTOP, and returns once every thread has stopped.
    pub fn stop(self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        self.wait_for_state('T');
    }

    pub fn resume(self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub fn wait_for_exit(self) {
        self.wait_for_state('Z');
    }

    /// Waits for a child from [`fork`], and tells whether it exited with status 0.
    pub fn succeeded(self) -> bool {
        waitpid(Some(self.pid()), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
    }

    /// Whether the kernel lets this process read the byte at `address` in that one.
    pub fn can_be_read_at(self, address: usize) -> bool {
        let mut byte = 0u8;
        let ours = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let theirs = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: 1 };
        // SAFETY: only `byte` is written.
        unsafe { libc::process_vm_readv(self.0, &ours, 1, &theirs, 1, 0) == 1 }
    }

    fn pid(self) -> Pid {
        Pid::from_raw(self.0).unwrap()
    }

    /// Also returns if the process is gone.
    fn wait_for_state(self, state: char) {
        let threads = || fs::read_dir(format!("/proc/{}/task", self.0)).into_iter().flatten().flatten();
        let in_state = |stat: String| stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(state));
        while !threads().filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok()).all(in_state) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The child in the parent, and `None` in the child, which must end with [`exit_child`].
pub fn fork() -> Option<Process> {
    // SAFETY: the child only allocates, which glibc allows, and calls the library, which promises to allow it.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork: {}", io::Error::last_os_error());
    (pid > 0).then_some(Process(pid))
}

/// Ends a forked child with status 0, without the parent's exit handlers.
pub fn exit_child() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Blocks until the launcher is done with the scenario, or has died.
pub fn wait_for_launcher() {
    // Not `Stdin::read`, whose lock a forked child would find held.
    while rustix::io::read(io::stdin(), &mut [0u8]) == Err(rustix::io::Errno::INTR) {}
}

/// The time on a clock that all processes of this machine share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

/// Has the kernel send this process SIGKILL when [`now`] reaches `time`, whatever it is doing then.
pub fn die_at(time: Duration) {
    // SAFETY: zeroes are valid for these structs, and each pointer is to a live local.
    unsafe {
        let (mut event, mut timer, mut setting): (libc::sigevent, _, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        setting.it_value = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, libc::TIMER_ABSTIME, &setting, std::ptr::null_mut()), 0);
    }
}

/// What a victim does once it has nothing left to do.
pub fn wait_to_be_killed() -> ! {
    loop {
        thread::park();
    }
}

/// Has a system call fail with `EPERM` in every thread of this process from now on, as in a strict container.
pub fn refuse_system_call(number: libc::c_long) {
    let statement = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, number as u32, 1),
        statement(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        statement(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, all_threads) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program is valid during the call.
    let status = unsafe { libc::syscall(libc::SYS_seccomp, mode, all_threads, &program) };
    assert_eq!(status, 0, "seccomp: {}", io::Error::last_os_error());
}

/// Runs `body` while this process can get no new descriptor.
pub fn out_of_descriptors<T>(body: impl FnOnce() -> T) -> T {
    let usual = getrlimit(Resource::Nofile);
    // Not 0, since `poll` refuses to watch more descriptors than the limit.
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    let value = body();
    setrlimit(Resource::Nofile, usual).unwrap();
    value
}

/// The CPU time that all threads of this process have used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Each thread's name and CPU time so far, to tell the library's from the driver's.
pub fn cpu_time_by_thread() -> Vec<(String, Duration)> {
    let of = |thread: fs::DirEntry| {
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        let nanoseconds = read("schedstat")?.split(' ').next()?.parse().ok()?;
        Some((read("comm")?.trim().to_owned(), Duration::from_nanos(nanoseconds)))
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(of).collect()
}

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}
