use encoding_rs::{Decoder, UTF_8};

/// Turns tokens' bytes into whole characters. Bytes that can never become one turn into U+FFFD.
pub struct Characters(Decoder);

impl Characters {
    pub fn new() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }

    /// Must not be called again after the `last` bytes.
    /// Whether no character is half read. Not after the last bytes.
    pub fn is_clear(&self) -> bool {
        self.0.latin1_byte_compatible_up_to(&[]).is_some()
    }

    pub fn push(&mut self, bytes: &[u8], last: bool) -> String {
        let capacity = self.0.max_utf8_buffer_length(bytes.len()).expect("a token is short");
        let mut text = String::with_capacity(capacity);
        // With that capacity it takes all the bytes.
        let _ = self.0.decode_to_string(bytes, &mut text, last);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_clear_only_between_characters() {
        let mut characters = Characters::new();
        let clear = [b'a', 0xe2, 0x82, 0xac, 0xff, 0xc3, b'a']
            .map(|byte| (characters.push(&[byte], false), characters.is_clear()).1);
        assert_eq!(clear, [true, false, false, true, true, false, true]);
    }
}
