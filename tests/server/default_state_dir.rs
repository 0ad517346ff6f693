//! A server without `--state-dir`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use standfast_loadtest::Client;
use standfast_loadtest::process::{self, Signal};

use crate::support::*;

/// The harness's own servers always get the flag.
struct Bare(Child, Client);

impl Bare {
    /// Gives the error if it does not start.
    fn start(home: &Path, [listen, admin]: [&str; 2]) -> Result<Self, String> {
        let mut command = standfast(home, &["serve", "--model", TINY, "--device", "cpu"]);
        command.args(["--listen", listen, "--admin-listen", admin]);
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut keeper = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut banner = BufReader::new(keeper.stdout.as_mut().unwrap()).lines();
        if banner.any(|line| line.unwrap().starts_with("curl ")) {
            return Ok(Self(keeper, Client::new(&format!("http://{listen}"))));
        }
        keeper.wait().unwrap();
        Err(fs::read_to_string(log).unwrap())
    }

    fn status(&self, key: &str) -> u16 {
        self.1.with_key(key).post(TEXT, &short()).unwrap().status
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        let _ = process::signal(self.0.id(), Signal::TERM);
        let _ = self.0.wait();
    }
}

fn standfast(home: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments).env("XDG_STATE_HOME", home).env("XDG_CACHE_HOME", home);
    command
}

#[track_caller]
fn run(home: &Path, admin: &str, arguments: &[&str]) -> String {
    let output = standfast(home, arguments).args(["--admin-listen", admin]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn a_server_that_changes_an_address_keeps_its_tenants_and_its_ledger_and_a_second_one_has_its_own() {
    let folder = tempfile::tempdir_in(quick_disk()).unwrap();
    let (home, addresses) = (folder.path(), [(); 6].map(|()| format!("127.0.0.1:{}", free_port())));
    let [listen, first, second, third, other_listen, other_admin] = addresses.each_ref().map(String::as_str);
    let server = Bare::start(home, [listen, first]).unwrap();
    run(home, first, &["tenant", "add", "acme"]);
    let key = run(home, first, &["key", "issue", "acme"]);
    assert_eq!(server.status(&key), 200);
    drop(server);
    // As a version that kept no list has left it.
    let own = home.join("standfast").join(first.rsplit(':').next().unwrap());
    let _ = fs::remove_file(own.join("addresses.json"));

    for (admin, requests) in [(second, 2), (third, 3)] {
        let server = Bare::start(home, [listen, admin]).unwrap();
        assert_eq!([server.status("none"), server.status(&key)], [401, 200]);
        assert!(run(home, admin, &["usage", "--csv"]).contains(&format!("\"acme\",{requests},")));
    }
    assert!(run(home, third, &["usage", "--csv"]).contains("\"acme\",3,"));

    // While that server is stopped, one with two new addresses may or may not be it.
    let refusal = Bare::start(home, [other_listen, other_admin]).err().unwrap();
    assert!(refusal.contains(own.to_str().unwrap()) && refusal.contains("--state-dir"), "{refusal}");
    let server = Bare::start(home, [listen, third]).unwrap();
    let other = Bare::start(home, [other_listen, other_admin]).unwrap();
    assert_eq!([server.status("none"), other.status("none")], [401, 200]);
    assert!(!run(home, other_admin, &["usage"]).contains("acme"));
}
