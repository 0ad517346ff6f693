//! Uploaded files.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, Server, wait_for};

use crate::operator::*;
use crate::support::*;

pub const FILES: &str = "/v1/files";

#[track_caller]
pub fn upload(client: &Client, content: &str) -> String {
    let reply = client.upload(content.as_bytes()).unwrap();
    assert_eq!((reply.status, &reply.json["bytes"]), (200, &json!(content.len())), "{}", reply.text);
    reply.json["id"].as_str().unwrap().into()
}

/// All that the server keeps for files and batches.
pub fn on_disk(server: &Server) -> Vec<PathBuf> {
    let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    entries(server.state_dir().join("files")).flat_map(entries).collect()
}

/// Changes a record of a server that is not running.
pub fn edit_record(server: &Server, id: &str, change: impl FnOnce(&mut Value)) {
    let path = on_disk(server).into_iter().find(|path| path.ends_with(format!("{id}.json"))).unwrap();
    let mut record = read_json(&path);
    change(&mut record);
    fs::write(path, record.to_string()).unwrap();
}

fn listed(client: &Client, query: &str) -> Vec<String> {
    let list = client.get(&format!("{FILES}{query}")).unwrap().json;
    list["data"].as_array().unwrap().iter().map(|file| file["id"].as_str().unwrap().into()).collect()
}

#[test]
fn a_file_is_its_tenants_alone_until_it_is_deleted_or_expires() {
    let mut server = serve(TINY);
    let [a, b] = ["a", "b"].map(|name| issue_key(&server, name, json!({})));
    let (owner, other) = (server.client.with_key(&a), server.client.with_key(&b));
    let [first, second, third] = ["one", "", "thrée\r\n"].map(|content| upload(&owner, content));
    assert_eq!(listed(&owner, ""), [&*third, &second, &first]);
    assert_eq!(listed(&owner, &format!("?order=asc&limit=1&after={first}")), [&*second]);
    assert!(listed(&owner, "?purpose=batch_output").is_empty() && listed(&other, "").is_empty());
    assert_eq!(owner.get(&format!("{FILES}/{third}/content")).unwrap().text, "thrée\r\n");
    assert_eq!(owner.get(&format!("{FILES}/{second}/content")).unwrap().text, "");
    let assert_unknown = |client: &Client, id: &str| {
        for (method, end) in [("GET", ""), ("GET", "/content"), ("DELETE", "")] {
            assert_error(&client.call(method, &format!("{FILES}/{id}{end}"), "").unwrap(), 404, "not_found");
        }
    };
    assert_unknown(&other, &first);
    assert_unknown(&owner, "file-1.json");
    assert_eq!(owner.call("DELETE", &format!("{FILES}/{first}"), "").unwrap().json["deleted"], true);
    assert_unknown(&owner, &first);

    let others = upload(&other, "theirs");
    command(&server, &["tenant", "remove", "b"]);
    assert_unknown(&add_tenant(&server, "b", json!({})), &others);
    server.kill_all();
    edit_record(&server, &second, |file| file["lifetime_s"] = 0.into());
    server.run_again().unwrap();
    assert_eq!(listed(&server.client.with_key(&a), ""), [&*third]);
    let is_left = |path: &PathBuf| [&first, &second, &others].iter().any(|id| path.to_string_lossy().contains(*id));
    wait_for("the sweep", || (!on_disk(&server).iter().any(is_left)).then_some(())).unwrap();
}

#[test]
fn an_upload_beyond_a_limit_or_without_storing_is_refused_and_leaves_nothing() {
    let server =
        model(TINY).config("[limits]\nmax_file_size = '8KiB'\nmax_file_storage = '10KiB'").unwrap().start().unwrap();
    let client = add_tenant(&server, "a", json!({}));
    for bytes in [8193, 2_000_000] {
        assert_error(&client.upload(&vec![b'x'; bytes]).unwrap(), 413, "request_too_large");
    }
    assert_error(&add_tenant(&server, "b", json!({"store": false})).upload(b"x").unwrap(), 403, "forbidden");
    assert_error(&client.post(FILES, &json!({})).unwrap(), 415, "unsupported_media_type");
    let form =
        |body: &str| client.post_with(FILES, ("content-type", "multipart/form-data; boundary=b"), body.as_bytes());
    let file = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\ntext";
    assert_error(&form(file).unwrap(), 400, "invalid_json");
    assert_eq!(form(&format!("{file}\r\n--b--\r\n")).unwrap().json["error"]["param"], "purpose");
    wait_for("partial files to go", || on_disk(&server).is_empty().then_some(())).unwrap();

    let hasty = add_tenant(&server, "d", json!({}));
    let head = format!("POST {FILES} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {}", hasty.key);
    let kind = "Content-Type: multipart/form-data; boundary=b";
    let unfinished = connect(&hasty, &format!("{head}\r\n{kind}\r\nContent-Length: 8000\r\n\r\n{file}"));
    wait_for("its partial file", || on_disk(&server).pop()).unwrap();
    assert_error(&hasty.upload(&[b'x'; 3000]).unwrap(), 503, "overloaded");
    drop(unfinished);
    wait_for("room", || (hasty.upload(&[b'x'; 3000]).unwrap().status == 200).then_some(())).unwrap();

    let largest = upload(&client, &"x".repeat(8192));
    assert_error(&client.upload(&[b'x'; 3000]).unwrap(), 400, "storage_full");
    upload(&add_tenant(&server, "c", json!({})), &"x".repeat(3000));
    client.call("DELETE", &format!("{FILES}/{largest}"), "").unwrap();
    upload(&client, &"x".repeat(3000));
    set_limits(&server, "max_stored_size = 0");
    assert_error(&client.upload(b"x").unwrap(), 403, "forbidden");
}

/// The memory that the gateway's connection logs take.
fn logged_bytes(server: &Server) -> u64 {
    let handles = fs::read_dir(format!("/proc/{}/fd", server.pid(Role::Gateway).unwrap())).unwrap().flatten();
    let is_log =
        |path: &PathBuf| fs::read_link(path).is_ok_and(|name| name.to_string_lossy().contains("connection-log"));
    let logs = handles.map(|handle| handle.path()).filter(is_log).flat_map(fs::metadata);
    logs.map(|log| std::os::unix::fs::MetadataExt::blocks(&log) * 512).max().unwrap()
}

fn read_head(socket: &mut TcpStream) -> usize {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(0);
        socket.read_exact(head.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    let head = String::from_utf8(head).unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && !head.contains("close"), "{head}");
    head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap()
}

#[test]
fn a_large_file_goes_up_and_down_through_the_gateways_deaths_and_is_not_held_in_memory() {
    let server = serve(TINY);
    let content = String::from_iter((0..12_000).map(|number| format!("{number:1000}"))).into_bytes();
    let start = b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";
    let end = b"\r\n--b\r\nContent-Disposition: form-data; name=\"purpose\"\r\n\r\nbatch\r\n--b--\r\n";
    let form = [&start[..], &content, end].concat();
    let chunked = [format!("{:x}\r\n", form.len()).as_bytes(), &form, b"\r\n0\r\n\r\n"].concat();
    let mut socket = connect(&server.client, "");
    let framings = [(format!("Content-Length: {}", form.len()), form), ("Transfer-Encoding: chunked".into(), chunked)];
    for (framing, body) in framings {
        let kind = "Content-Type: multipart/form-data; boundary=b\r\nAuthorization: Bearer secret";
        write!(socket, "POST {FILES} HTTP/1.1\r\nHost: test\r\n{kind}\r\n{framing}\r\n\r\n").unwrap();
        socket.write_all(&body[..4_000_000]).unwrap();
        let is_spill = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|file| file.len() > 3_000_000) && path.extension().unwrap() == "request"
        };
        let spill = wait_for("the body to be spilled", || on_disk(&server).into_iter().find(is_spill)).unwrap();
        assert!(logged_bytes(&server) < 2_000_000);
        assert!(!fs::read_to_string(spill).unwrap().contains("secret"));
        replace(&server, Role::Gateway);
        socket.write_all(&body[4_000_000..]).unwrap();
        replace(&server, Role::Gateway);
        let mut reply = vec![0; read_head(&mut socket)];
        socket.read_exact(&mut reply).unwrap();

        let id = serde_json::from_slice::<Value>(&reply).unwrap()["id"].as_str().unwrap().to_owned();
        write!(socket, "GET {FILES}/{id}/content HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        let mut received = vec![0; read_head(&mut socket)];
        replace(&server, Role::Gateway);
        socket.read_exact(&mut received).unwrap();
        assert!(received == content);
    }
    assert_eq!(listed(&server.client, "").len(), 2);
}
