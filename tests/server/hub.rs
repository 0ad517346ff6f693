//! Downloads, from a stand-in for Hugging Face on loopback.

mod mock;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use candle_core::quantized::GgmlDType::BF16;
use serde_json::json;
use standfast_loadtest::{Launch, Server, wait_for};

use self::mock::{Fault, Hub, TOKEN, sha256};
use crate::checkpoints::Folder;
use crate::embeddings::check_vectors;
use crate::gguf_support::{Gguf, alter, set_type};
use crate::operator::{command, fails};
use crate::support::*;

const ID: &str = "owner/tiny";
const MAIN: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";
const THIRD: &str = "3333333333333333333333333333333333333333";
const FIRST_SHARD: &str = "model-00001-of-00004.safetensors";

fn hub_with(name: &str) -> Hub {
    let hub = Hub::start();
    hub.push("main", MAIN, fixture(name));
    hub
}

fn greeting(server: &Server) -> Answer {
    ask(&server.client, &with(&chat("hi"), json!({"temperature": 0, "max_tokens": 20})))
}

fn answer_of(launch: Launch) -> Answer {
    greeting(&launch.start().unwrap())
}

fn expected(name: &str) -> Answer {
    answer_of(model(&fixture(name)))
}

fn first_shard() -> Vec<u8> {
    fs::read(fixture("tiny-llama").join(FIRST_SHARD)).unwrap()
}

fn partial_first_shard(hub: &Hub) -> PathBuf {
    hub.cached(&format!("blobs/{}.incomplete", sha256(&first_shard())))
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_cache() {
    let (hub, expected) = (hub_with("tiny-llama"), expected("tiny-llama"));
    assert_eq!(answer_of(hub.launch(ID)), expected);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), MAIN);
    let link = hub.cached(&format!("snapshots/{MAIN}/{FIRST_SHARD}")).read_link().unwrap();
    assert_eq!(link, PathBuf::from("../../blobs").join(sha256(&first_shard())));
    assert!(hub.cached(&format!(".no_exist/{MAIN}/model.safetensors")).exists());

    hub.take_requests();
    fs::write(hub.home.path().join("token"), format!("{TOKEN}\n")).unwrap();
    assert!(!hub.launch(ID).unset("HF_TOKEN").start().unwrap().log().unwrap().contains("cached model"));
    assert!(hub.take_requests().iter().all(|request| request.starts_with("HEAD")));
    assert_eq!(answer_of(hub.launch(ID).env("HF_HUB_OFFLINE", "1")), expected);
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_cached_model_starts_whatever_is_wrong_with_the_hub_or_the_token() {
    let hub = hub_with("tiny-llama");
    let expected = answer_of(hub.launch(ID));
    // Bound but not listening, so that connections are refused.
    let closed = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&closed, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let down = format!("http://{:?}", rustix::net::getsockname(&closed).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = format!("http://{}", listener.local_addr().unwrap());
    let at = |endpoint: &str, source| hub.launch(source).env("HF_ENDPOINT", endpoint).env("HF_HUB_ETAG_TIMEOUT", "1");
    thread::scope(|scope| {
        scope.spawn(|| refuses_to_start(at(&down, "owner/other"), &["cannot download config.json", "refused"]));
        scope.spawn(|| refuses_to_start(at(&silent, "owner/other"), &["does not answer"]));
        let failing = [403, 429, 503].map(|status| format!("{}/fail{status}", hub.url));
        for endpoint in [&down, &silent].into_iter().chain(&failing) {
            assert_eq!(answer_of(at(endpoint, ID)), expected);
        }
        let server = hub.launch(ID).env("HF_TOKEN", "hf_expired").start().unwrap();
        assert!(greeting(&server) == expected && server.log().unwrap().contains("HF_TOKEN"));
    });
}

#[test]
fn a_rate_limit_is_waited_out_as_told() {
    let expected = &expected("tiny-llama");
    thread::scope(|scope| {
        for (method, header) in [("HEAD", "RateLimit: \"resolvers\";r=0;t=2"), ("GET", "Retry-After: 2")] {
            scope.spawn(move || {
                let hub = hub_with("tiny-llama");
                hub.state().rate_limit = Some((method, header, Duration::from_secs(2)));
                assert_eq!(answer_of(hub.launch(ID)), *expected);
                assert_eq!(hub.state().rate_limited, 1);
            });
        }
    });
}

#[test]
fn servers_wait_for_the_lock_of_another_download_and_fetch_each_file_once() {
    let (hub, expected) = (hub_with("tiny-llama"), expected("tiny-llama"));
    let locks = hub.home.path().join("hub/.locks/models--owner--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(sha256(&first_shard())).with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let inode = format!(":{} ", std::os::unix::fs::MetadataExt::ino(&lock.metadata().unwrap()));
    let waiters = || {
        let locks = fs::read_to_string("/proc/locks").unwrap();
        locks.lines().filter(|line| line.contains("->") && line.contains(&inode)).count()
    };
    thread::scope(|scope| {
        let servers = [0, 1].map(|_| scope.spawn(|| answer_of(hub.launch(ID))));
        let have_come = || waiters() == 2 || servers.iter().any(|server| server.is_finished());
        wait_for("both to wait", || have_come().then_some(())).unwrap();
        let downloads = hub.state().starts.len();
        lock.unlock().unwrap();
        assert!(downloads == 0 && servers.into_iter().all(|server| server.join().unwrap() == expected));
    });
    assert_eq!(hub.state().starts, [0; 4]);
}

#[test]
fn a_download_that_stalls_or_breaks_goes_on_where_it_stopped() {
    let hub = hub_with("tiny-llama");
    // More of them than are tolerated without progress.
    hub.state().faults = [Fault::Stall(100)].into_iter().chain([100; 5].map(Fault::Cut)).collect();
    hub.state().faults.push_back(Fault::IgnoreRange);
    assert_eq!(answer_of(hub.launch(ID).env("HF_HUB_DOWNLOAD_TIMEOUT", "2")), expected("tiny-llama"));
    assert_eq!(hub.state().starts, [0, 100, 200, 300, 400, 500, 600, 0, 0, 0]);
}

#[test]
fn an_interrupted_download_is_resumed_by_the_next_and_damage_is_never_kept() {
    let (hub, expected) = (hub_with("tiny-llama"), expected("tiny-llama"));
    let partial = partial_first_shard(&hub);
    hub.state().faults.push_back(Fault::Stall(5000));
    let server = hub.launch(TINY).env("HF_HUB_DOWNLOAD_TIMEOUT", "3600").start().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| fails(&server, &["model", "add", ID]));
        wait_for("a part", || partial.metadata().ok().filter(|file| file.len() == 5000)).unwrap();
        command(&server, &["model", "remove", ID]);
    });
    assert_eq!(answer_of(hub.launch(ID)), expected);
    assert_eq!(hub.state().starts, [0, 5000, 0, 0, 0]);

    fs::remove_file(partial.with_extension("")).unwrap();
    hub.state().faults.push_back(Fault::Damage);
    refuses_to_start(hub.launch(ID), &[FIRST_SHARD, "checksum"]);
    fs::write(&partial, [0; 7000]).unwrap();
    hub.state().starts.clear();
    assert_eq!(answer_of(hub.launch(ID)), expected);
    assert_eq!(hub.state().starts, [7000, 0]);
}

#[test]
fn offline_a_file_that_was_never_fetched_is_not_taken_for_absent() {
    let hub = hub_with("tiny-roberta");
    hub.launch(ID).start().unwrap();
    let offline = || hub.launch(ID).env("HF_HUB_OFFLINE", "1");
    check_vectors(&offline().start().unwrap().client, "tiny-roberta");

    fs::remove_file(hub.cached(&format!("snapshots/{MAIN}/modules.json"))).unwrap();
    refuses_to_start(offline(), &["modules.json", "does not say whether", MAIN]);
    refuses_to_start(hub.launch(ID).env("HF_TOKEN", "hf_expired"), &["modules.json", "does not say whether"]);
    let mark = hub.cached(&format!(".no_exist/{MAIN}/modules.json"));
    fs::write(&mark, "").unwrap();
    offline().start().unwrap();

    // As `hf download` leaves it.
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    fs::create_dir(hub.cached("trees")).unwrap();
    let list = |files| {
        let tree = json!({"format_version": 1, "files": files});
        fs::write(hub.cached(&format!("trees/{MAIN}.json")), tree.to_string()).unwrap();
    };
    list(json!({"config.json": {}, "modules.json": {}}));
    refuses_to_start(offline(), &["modules.json"]);
    list(json!({"config.json": {}}));
    offline().start().unwrap();

    let hub = hub_with("tiny-llama");
    hub.launch(ID).start().unwrap();
    fs::remove_file(hub.cached(&format!("snapshots/{MAIN}/generation_config.json"))).unwrap();
    refuses_to_start(hub.launch(ID).env("HF_HUB_OFFLINE", "1"), &["generation_config.json", "does not say whether"]);
}

#[test]
fn offline_a_cache_that_another_client_has_filled_is_enough() {
    // With the files that such a client asks for and finds absent.
    let filled = |files: &Path, absent: &[&str]| {
        let hub = Hub::start();
        let (snapshot, marks) = (hub.cached(&format!("snapshots/{MAIN}")), hub.cached(&format!(".no_exist/{MAIN}")));
        for folder in [&hub.cached("snapshots"), &hub.cached("refs"), &marks] {
            fs::create_dir_all(folder).unwrap();
        }
        std::os::unix::fs::symlink(files, snapshot).unwrap();
        fs::write(hub.cached("refs/main"), MAIN).unwrap();
        absent.iter().for_each(|name| fs::write(marks.join(name), "").unwrap());
        hub
    };
    let offline = |hub: &Hub| hub.launch(ID).env("HF_HUB_OFFLINE", "1");
    assert_eq!(answer_of(offline(&filled(&fixture("tiny-llama"), &[]))), expected("tiny-llama"));

    let hub = filled(&fixture("tiny-roberta"), &["tokenizer_config.json", "sentence_bert_config.json"]);
    let server = offline(&hub).start().unwrap();
    check_vectors(&server.client, "tiny-roberta");
    let warning = "going on without config_sentence_transformers.json";
    wait_for("the warning", || server.log().unwrap().contains(warning).then_some(())).unwrap();
    fs::create_dir(hub.cached("trees")).unwrap();
    let list = json!({"format_version": 1, "files": {"config_sentence_transformers.json": {}}});
    fs::write(hub.cached(&format!("trees/{MAIN}.json")), list.to_string()).unwrap();
    refuses_to_start(offline(&hub), &["config_sentence_transformers.json"]);

    let whole = Folder::tiny_llama();
    fs::remove_file(whole.as_ref().join("generation_config.json")).unwrap();
    whole.write(".gitattributes", "");
    assert_eq!(answer_of(offline(&filled(whole.as_ref(), &[]))), expected("tiny-llama"));
}

#[test]
fn a_reload_follows_a_branch_whose_model_has_changed() {
    let hub = hub_with("tiny-llama");
    let server = hub.launch(ID).start().unwrap();
    let (first, instance) = (greeting(&server), server.status().unwrap().models[0].instance_id);
    // The same files in another commit, which are not even downloaded.
    hub.push("main", SECOND, fixture("tiny-llama"));
    fs::remove_dir_all(hub.cached("blobs")).unwrap();
    hub.take_requests();
    command(&server, &["reload"]);
    assert!(hub.take_requests().iter().all(|request| request.starts_with("HEAD")));
    assert_eq!(server.status().unwrap().models[0].instance_id, instance);

    hub.push("main", THIRD, fixture("tiny-llama-odd"));
    hub.state().faults.push_back(Fault::Damage);
    assert!(fails(&server, &["reload"]).contains("checksum"));
    assert_eq!((greeting(&server), fs::read_to_string(hub.cached("refs/main")).unwrap()), (first, MAIN.into()));
    command(&server, &["reload"]);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), THIRD);
    assert_eq!(greeting(&server), expected("tiny-llama-odd"));
}

#[test]
fn a_retry_that_is_downloading_holds_up_no_change() {
    let hub = hub_with("tiny-llama");
    hub.state().faults.extend([Fault::Damage, Fault::Stall(5000)]);
    let server = hub.launch(ID).args(["--model", TINY]).env("HF_HUB_DOWNLOAD_TIMEOUT", "3600").start().unwrap();
    wait_for("the retry", || partial_first_shard(&hub).metadata().ok().filter(|file| file.len() == 5000)).unwrap();
    command(&server, &["model", "add", TINY, "--name", "third"]);
    wait_for("the model", || model_ids(&server.client).contains(&json!(ID)).then_some(())).unwrap();
    assert_eq!(hub.state().starts, [0, 0, 5000, 0, 0, 0]);
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let (hub, expected) = (hub_with("tiny-llama"), expected("tiny-llama-odd"));
    for revision in ["odd", "refs/pr/1", SECOND] {
        hub.push(revision, SECOND, fixture("tiny-llama-odd"));
        assert_eq!(answer_of(hub.launch(&format!("{ID}@{revision}"))), expected);
    }
}

#[test]
fn a_gguf_file_is_named_after_its_repository() {
    let (hub, files) = (Hub::start(), Folder::empty());
    fs::copy(Gguf::tiny_llama().write(|_| BF16), files.path("tiny.gguf")).unwrap();
    hub.push("main", MAIN, &files);
    let expected = answer_of(hub.launch("owner/tiny/tiny.gguf"));
    assert!(hub.take_requests().iter().all(|request| request.contains("/tiny.gguf ")));
    assert_eq!(
        answer_of(hub.launch("owner/tiny/tiny.gguf").env("HF_ENDPOINT", format!("{}/fail503", hub.url))),
        expected
    );
    refuses_to_start(hub.launch("owner/tiny/huge.gguf"), &["has no huge.gguf"]);
}

#[test]
fn a_tag_names_one_gguf_model_with_all_of_its_parts_also_without_the_hub() {
    let (hub, files, mut gguf) = (Hub::start(), Folder::empty(), Gguf::tiny_llama());
    let whole = gguf.write(|_| BF16);
    let expected = answer_of(model(&whole));
    fs::copy(whole, files.path("tiny-UD-Q4_K_M.gguf")).unwrap();
    for name in ["mmproj-tiny-Q4_K_M.gguf", "tiny-Q4_K_M.md", "one-Q8_0.gguf", "other-Q8_0.gguf"] {
        files.write(name, "not the model");
    }
    let [_, second] = gguf.write_parts(&files.path("Q4_K_M/tiny-Q4_K_M"));
    hub.push("main", MAIN, &files);
    let (tagged, failing) = ("owner/tiny:Q4_K_M", format!("{}/fail403", hub.url));

    assert_eq!(answer_of(hub.launch("owner/tiny:UD-Q4_K_M")), expected);
    refuses_to_start(hub.launch(tagged).env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE", "there are UD-Q4_K_M"]);
    refuses_to_start(hub.launch(tagged).env("HF_ENDPOINT", &failing), &["cannot list its files"]);
    refuses_to_start(hub.launch("owner/tiny:Q4_K"), &["tag Q4_K; there are Q4_K_M, Q8_0, UD-Q4_K_M"]);
    refuses_to_start(hub.launch("owner/tiny:Q8_0"), &["several", "one-Q8_0.gguf, other-Q8_0.gguf"]);
    refuses_to_start(hub.launch("owner/tiny@v9:Q4_K_M"), &["revision `v9`"]);

    fs::rename(&second, files.path("aside")).unwrap();
    refuses_to_start(hub.launch(tagged), &["has no Q4_K_M/tiny-Q4_K_M-00002-of-00002.gguf"]);
    fs::rename(files.path("aside"), &second).unwrap();
    hub.push("main", SECOND, &files);
    let server = hub.launch("owner/tiny@main:q4_k_m").start().unwrap();
    assert_eq!(greeting(&server), expected);
    assert_eq!(answer_of(hub.launch(tagged).env("HF_HUB_OFFLINE", "1")), expected);
    assert_eq!(answer_of(hub.launch(tagged).env("HF_ENDPOINT", &failing)), expected);
    assert_eq!(answer_of(hub.launch("owner/tiny/Q4_K_M/tiny-Q4_K_M-00001-of-00002.gguf")), expected);

    let instance = || server.status().unwrap().models[0].instance_id;
    let before = instance();
    command(&server, &["reload"]);
    assert_eq!(instance(), before);
    alter(&second, |bytes| bytes.push(0));
    hub.push("main", THIRD, &files);
    command(&server, &["reload"]);
    assert_ne!(instance(), before);
}

#[test]
fn a_gguf_files_header_is_checked_before_the_rest_is_downloaded() {
    const BYTES: usize = 36 << 20;
    let (hub, files) = (Hub::start(), Folder::empty());
    let (whole, path) = (fs::read(Gguf::tiny_llama().write(|_| BF16)).unwrap(), files.path("tiny.gguf"));
    let padded = [&whole[..], &vec![0; BYTES - whole.len()]].concat();
    fs::write(&path, &padded).unwrap();
    alter(&path, |bytes| set_type(bytes, "token_embd.weight", 21));
    hub.push("main", MAIN, &files);
    refuses_to_start(hub.launch("owner/tiny/tiny.gguf"), &["tiny.gguf", "IQ3_S is not supported"]);
    let [blob] = &Vec::from_iter(fs::read_dir(hub.cached("blobs")).unwrap().map(Result::unwrap))[..] else { panic!() };
    assert!(blob.metadata().unwrap().len() < BYTES as u64);

    fs::write(&path, padded).unwrap();
    hub.push("main", SECOND, &files);
    hub.state().starts.clear();
    hub.launch("owner/tiny/tiny.gguf").start().unwrap();
    assert!(matches!(hub.state().starts[..], [0, rest] if rest >= 32 << 20));
}

#[test]
fn a_wrong_id_revision_or_token_is_named() {
    let hub = hub_with("tiny-llama");
    refuses_to_start(hub.launch("owner/tyni"), &["owner/tyni", "no such model"]);
    refuses_to_start(hub.launch("owner/tiny@v9"), &["revision `v9`"]);
    refuses_to_start(hub.launch(ID).env("HF_TOKEN", "hf_other"), &["HF_TOKEN"]);
    refuses_to_start(hub.launch(ID).env("HF_HUB_OFFLINE", "true"), &["HF_HUB_OFFLINE"]);
}
