//! Which state directory a server has without `--state-dir`.
//!
//! Each is named after the admin port of its first start, and lists the addresses that it has served on. So servers on
//! one machine keep apart by themselves, and one that changes an address keeps its tenants and its ledger.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use standfast_store::{DATABASE_FILE, TENANTS_MARKER};

use super::{ADMIN_URL_FILE, is_in_use};

pub const ADDRESSES_FILE: &str = "addresses.json";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    pub listen: SocketAddr,
    pub admin_port: u16,
}

/// A directory that is there already.
#[derive(Debug)]
struct KnownDir {
    path: PathBuf,
    /// The latest last. It is empty if only commands have used it, or only a version that kept no list.
    history: Vec<Addresses>,
    /// The admin port that it last had, also if that was chosen by the kernel.
    announced_port: Option<u16>,
    is_in_use: bool,
    has_tenants: bool,
}

pub fn for_server(addresses: &Addresses) -> Result<PathBuf> {
    let home = home()?;
    choose(&home, &list_known(&home), addresses)
}

/// For a command: the directory of the server with that admin port, or else the one that began with it.
pub fn locate(chosen: Option<&Path>, admin_port: u16) -> Result<PathBuf> {
    if let Some(path) = chosen {
        return Ok(path.into());
    }
    let home = home()?;
    let found = list_known(&home).into_iter().filter(|known| known.announced_port == Some(admin_port));
    let found = found.max_by_key(|known| (known.is_in_use, !known.history.is_empty()));
    Ok(found.map_or_else(|| home.join(admin_port.to_string()), |known| known.path))
}

pub fn record(folder: &Path, addresses: &Addresses) -> Result<()> {
    let mut history = history(folder);
    if history.last() == Some(addresses) {
        return Ok(());
    }
    history.retain(|earlier| earlier != addresses);
    history.push(*addresses);
    let temporary = folder.join(ADDRESSES_FILE).with_extension("new");
    fs::write(&temporary, serde_json::to_vec(&history)?)?;
    Ok(fs::rename(temporary, folder.join(ADDRESSES_FILE))?)
}

/// The first of the rules that any directory meets decides. A guess could open a server or mix two ledgers.
fn choose(home: &Path, all: &[KnownDir], wanted: &Addresses) -> Result<PathBuf> {
    let (has_listen, has_admin) = (wanted.listen.port() != 0, wanted.admin_port != 0);
    let is_fixed = has_listen || has_admin;
    let name = if has_admin { wanted.admin_port.to_string() } else { format!("pid-{}", process::id()) };
    let named = home.join(&name);
    let shares_an_address = |known: &KnownDir| match known.history.last() {
        Some(last) => has_listen && last.listen == wanted.listen || has_admin && last.admin_port == wanted.admin_port,
        None => known.path == named || known.announced_port == Some(wanted.admin_port),
    };
    let may_have_moved = |known: &KnownDir| {
        let is_throwaway = known.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pid-"));
        !known.is_in_use && known.history.last().map_or(!is_throwaway, |last| last.listen == wanted.listen)
    };
    let stopped =
        |rule: &dyn Fn(&KnownDir) -> bool| all.iter().filter(|known| !known.is_in_use && rule(known)).collect();
    let rules: [Vec<&KnownDir>; 5] = [
        all.iter().filter(|known| is_fixed && known.history.last() == Some(wanted)).collect(),
        all.iter().filter(|known| shares_an_address(known)).collect(),
        all.iter().filter(|known| is_fixed && known.history.contains(wanted)).collect(),
        stopped(&|known| may_have_moved(known) && known.has_tenants),
        stopped(&|known| may_have_moved(known) && is_fixed),
    ];
    // A directory that has never listed the port in its name may be this server's from before there were lists.
    let has_left = |path: &Path| {
        let began_here = |known: &KnownDir| known.history.iter().any(|earlier| earlier.admin_port == wanted.admin_port);
        all.iter().any(|known| known.path == path && (path != named || began_here(known)))
    };
    let mut names = [named.clone()].into_iter().chain((2..).map(|number| home.join(format!("{name}-{number}"))));
    let fresh = names.find(|path| !has_left(path)).expect("there are more names than directories");
    let ambiguous = match rules.into_iter().find(|met| !met.is_empty()) {
        Some(met) if met.len() == 1 => return Ok(met[0].path.clone()),
        Some(met) if is_fixed => met,
        _ => stopped(&|known| known.has_tenants && is_fixed),
    };
    if ambiguous.is_empty() {
        return Ok(fresh);
    }
    let paths: Vec<_> = ambiguous.iter().map(|known| known.path.display().to_string()).collect();
    bail!(
        "cannot tell whether this is the server of {}; say which with --state-dir, or pass --state-dir {} for a new \
         one. Later starts at these addresses will not need it",
        paths.join(" or of "),
        fresh.display()
    )
}

fn list_known(home: &Path) -> Vec<KnownDir> {
    let paths = fs::read_dir(home).into_iter().flatten().flatten().map(|entry| entry.path());
    let describe = |path: PathBuf| {
        let (history, has_tenants) = (history(&path), path.join(TENANTS_MARKER).exists());
        let is_used = has_tenants || !history.is_empty() || path.join(DATABASE_FILE).exists();
        let url = fs::read_to_string(path.join(ADMIN_URL_FILE)).unwrap_or_default();
        let announced_port = url.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        is_used.then(|| KnownDir { is_in_use: is_in_use(&path), path, history, announced_port, has_tenants })
    };
    paths.filter_map(describe).collect()
}

fn history(folder: &Path) -> Vec<Addresses> {
    serde_json::from_slice(&fs::read(folder.join(ADDRESSES_FILE)).unwrap_or_default()).unwrap_or_default()
}

fn home() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let states = chosen.or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(states.context("there is no home directory; pass --state-dir")?.join("standfast"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at((listen, admin_port): (u16, u16)) -> Addresses {
        Addresses { listen: ([127, 0, 0, 1], listen).into(), admin_port }
    }

    fn known(name: &str, history: &[(u16, u16)], state: &str) -> KnownDir {
        let (is_in_use, has_tenants) = (state.contains("running"), state.contains("tenants"));
        let history = history.iter().copied().map(at).collect();
        KnownDir { path: name.into(), history, announced_port: None, is_in_use, has_tenants }
    }

    /// `None` for a refusal.
    #[track_caller]
    fn check(all: &[KnownDir], ports: (u16, u16), expected: Option<&str>) {
        assert_eq!(choose(Path::new(""), all, &at(ports)).ok(), expected.map(PathBuf::from));
    }

    #[test]
    fn a_server_keeps_its_directory_while_one_address_stays() {
        for state in ["tenants", "running", ""] {
            let all = [known("81", &[(80, 81)], state), known("91", &[(90, 91)], "tenants")];
            for ports in [(80, 81), (80, 71), (70, 81), (80, 0)] {
                check(&all, ports, Some("81"));
            }
            check(&all, (80, 91), None);
        }
        check(&[known("81", &[(0, 81)], "tenants")], (0, 0), Some("81"));
        check(&[known("81", &[(0, 81)], "")], (0, 71), Some("81"));
    }

    #[test]
    fn a_further_server_gets_its_own_unless_it_may_be_one_that_has_tenants() {
        check(&[], (80, 81), Some("81"));
        check(&[known("81", &[(80, 81)], "running tenants")], (90, 91), Some("91"));
        check(&[known("81", &[(0, 81)], "running tenants")], (0, 91), Some("91"));
        check(&[known("81", &[(80, 81)], "")], (90, 91), Some("91"));
        check(&[known("81", &[(80, 81)], "tenants")], (90, 91), None);
        let moved = [known("81", &[(80, 81), (80, 71), (70, 71)], "running tenants")];
        check(&moved, (90, 81), Some("81-2"));
        check(&moved, (80, 81), Some("81"));
        let throwaways = [known("pid-a", &[(0, 0)], ""), known("81", &[(80, 81)], "tenants")];
        check(&throwaways, (0, 0), Some(&format!("pid-{}", process::id())));
    }

    #[test]
    fn a_directory_without_a_list_is_found_by_its_name_or_as_the_only_one() {
        let (a, b) = (|| known("81", &[], "tenants"), || known("91", &[], "tenants"));
        check(&[a(), b()], (80, 91), Some("91"));
        check(&[a()], (80, 71), Some("81"));
        check(&[a(), b()], (80, 71), None);
        check(&[KnownDir { announced_port: Some(71), ..a() }, b()], (80, 71), Some("81"));
        check(&[known("81", &[], "running tenants")], (90, 91), Some("91"));
        check(&[known("81", &[(90, 91)], "running tenants")], (80, 81), Some("81"));
    }
}
