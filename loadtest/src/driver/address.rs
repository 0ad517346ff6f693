use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use reqwest::Url;

/// The URL that a server's routes are under, which usually ends in `/v1`.
#[derive(Clone)]
pub struct Address(Url);

impl Address {
    /// Its errors do not quote the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let scheme = if text.contains("://") { "" } else { "http://" };
        let mut url = Url::parse(&format!("{scheme}{text}")).context("the URL is not valid")?;
        ensure!(matches!(url.scheme(), "http" | "https"), "the URL must be http or https, not {}", url.scheme());
        let path = url.path().trim_end_matches('/');
        let path = ["/chat/completions", "/completions", "/models"].into_iter().fold(path, str::trim_end_matches);
        // Some providers have their routes under the likes of `/v1beta/openai`.
        let is_version = |part: &str| part.strip_prefix('v').is_some_and(|rest| rest.starts_with(char::is_numeric));
        let version = if path.split('/').any(is_version) { "" } else { "/v1" };
        url.set_path(&format!("{path}{version}"));
        Ok(Self(url))
    }

    pub fn of(&self, route: &str) -> Url {
        let mut url = self.0.clone();
        url.set_path(&format!("{}/{route}", self.0.path()));
        url
    }

    pub fn is_secure(&self) -> bool {
        self.0.scheme() == "https"
    }

    pub fn is_local(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default();
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
            Err(_) => host.rsplit('.').next() == Some("localhost"),
        }
    }
}

impl fmt::Display for Address {
    /// Leaves out the user, the password and the query.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", self.0.origin().ascii_serialization(), self.0.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_url_finds_the_routes() {
        for (text, chat) in [
            ("localhost:8000", "http://localhost:8000/v1/chat/completions"),
            (" http://127.0.0.1:8000/ ", "http://127.0.0.1:8000/v1/chat/completions"),
            ("[::1]:8000/v1/", "http://[::1]:8000/v1/chat/completions"),
            ("HTTPS://localhost/v1/chat/completions", "https://localhost/v1/chat/completions"),
            ("localhost/vllm", "http://localhost/vllm/v1/chat/completions"),
            ("localhost/v1beta/openai/?version=2", "http://localhost/v1beta/openai/chat/completions?version=2"),
        ] {
            let address = Address::parse(text).unwrap();
            assert_eq!(address.of("chat/completions").as_str(), chat);
            assert!(address.is_local(), "{text}");
        }
        assert!(!Address::parse("localhost.example").unwrap().is_local());
        assert!(["", "ftp://localhost", "localhost:port"].iter().all(|text| Address::parse(text).is_err()));
    }

    #[test]
    fn secrets_are_not_shown() {
        assert_eq!(Address::parse("me:secret@localhost:1?key=secret").unwrap().to_string(), "http://localhost:1/v1");
    }
}
