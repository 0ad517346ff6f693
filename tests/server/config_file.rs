//! A mistake in the configuration file is reported with the file, the line and the cause.

use std::fs;
use std::process::Command;

use crate::support::*;

/// What `--check` says, after the name of the file.
fn refusal(toml: &str, flags: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("my.toml"), toml).unwrap();
    let mut command = Command::new(BINARY);
    command.args(["serve", "--check", "--model", TINY, "--config", "my.toml"]).args(flags).current_dir(&folder);
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{toml}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn each_mistake_has_its_line_and_cause() {
    for (toml, line, cause) in [
        ("\nlisten\u{A0}= 'x'", 2, "a no-break space (U+00A0)"),
        ("[[tenants]]\n\u{A0}\u{A0}name = 'é'", 2, "a no-break space"),
        ("[[tenants]]\nkeys = ['sk-secret']\u{202F}", 2, "a no-break space (U+202F)"),
        ("[[tenants]]\nkeys = [“sk-secret”]", 2, "a typographic quote"),
        ("threads =\u{3000}2", 1, "an unusual space"),
        ("# é\n\u{200B}threads = 2", 2, "an invisible character"),
        ("threads = 2\n\u{1A}", 2, "a control character"),
        ("```toml\nthreads = 2\n```\n", 1, "a Markdown fence"),
        ("threads = 2\r\n```\r\n", 2, "a Markdown fence"),
        ("models:\n  - source: a", 1, "YAML"),
        ("{\n  \"threads\": 2\n}", 1, "JSON"),
        ("listen = 'é' 'b' # “é”", 1, "expected newline"),
        ("[[tenants]]\nname = 'a'\n\n[[tenants]]\nkeys = ['sk-secret']", 4, "has no `name`"),
        ("[[tenants]]\nname = 'a'\n[[tenants]]\nweight = 2\nname = 'a'", 5, "two tenants"),
        ("[[tenants]]\nname = 'a'\nweight = 0", 3, "weight must be"),
        ("[[tenants]]\nname = 'a'\nkeys = [\n'sk-secret',\n'sk-secret ',\n]", 5, "has a space"),
        ("tenants = [\n{ name = 'a', models = ['b'] }]", 2, "the model `b`"),
        ("[[models]]\nsource = 'a'\n[[models]]\nsource = 'a'", 3, "two models"),
        ("\n[[models]]\nname = 'a'", 2, "missing field `source`"),
        ("[limits]\nmax_running = 1\nhang_timeout = '1ms'", 3, "at least 500 ms"),
        ("\nlimits.max_body_size = '1GiB'", 2, "256 MiB"),
        ("\nthreads = 9999", 2, "at most 512"),
        ("\ncpu_kernels = 'mmx'", 2, "mmx"),
        ("\nstore = 'mysql://a:sk-secret@b'", 2, "postgres"),
        ("cors_origins = [\n'*',\n'app.example']", 3, "CORS origin"),
    ] {
        let message = refusal(toml, &[]);
        assert!(message.starts_with(&format!("error: my.toml: line {line}: ")), "{toml}\n{message}");
        assert!(message.contains(cause) && !message.contains("sk-secret"), "{toml}\n{message}");
    }
}

#[test]
fn a_mistake_in_a_flag_is_not_laid_to_the_file() {
    assert_eq!(refusal("threads = 2", &["--threads", "9999"]), "error: threads must be at most 512\n");
    let message = refusal("cors_origins = ['*']", &["--cors-origin", "app.example"]);
    assert!(message.starts_with("error: the CORS origin"), "{message}");
}
