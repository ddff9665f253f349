//! Splits preprocessed C++ into words, literals and single marks of punctuation.

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub start: usize,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn is_name(&self) -> bool {
        self.text.bytes().all(is_word) && !self.text.starts_with(|c: char| c.is_ascii_digit())
    }
}

/// The tokens from `start` on, without line markers and pragmas.
pub(super) fn tokens(source: &str, mut start: usize) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    while let Some(&first) = source.as_bytes().get(start) {
        let rest = &source[start..];
        let len = match first {
            b'#' => rest.find('\n').unwrap_or(rest.len()),
            b'"' | b'\'' => quoted(rest.as_bytes()),
            b'0'..=b'9' => run(rest, |byte| is_word(byte) || byte == b'.' || byte == b'\''),
            _ if is_word(first) => raw_string(rest).unwrap_or_else(|| run(rest, is_word)),
            _ => 1,
        };
        if first != b'#' && !first.is_ascii_whitespace() {
            tokens.push(Token { text: &rest[..len], start });
        }
        start += len;
    }
    tokens
}

/// The user's file and line for an offset, from the preprocessor's `# 12 "name"` markers.
pub(super) fn location(source: &str, offset: usize) -> String {
    let marked = source[..offset].rsplit('\n').enumerate().find_map(|(distance, line)| {
        let (number, rest) = line.strip_prefix("# ")?.split_once(" \"")?;
        let number = number.parse::<usize>().ok()?.saturating_add(distance).saturating_sub(1);
        Some(format!("{}:{number}", rest.rsplit_once('"')?.0))
    });
    marked.unwrap_or_else(|| "<source>".into())
}

/// Clang writes the accents of a file name in octal, and then refuses to read that back.
pub(super) fn unescape_markers(source: &[u8]) -> String {
    let mut text = Vec::with_capacity(source.len());
    for mut line in source.split_inclusive(|&byte| byte == b'\n') {
        if line.starts_with(b"# ") {
            while let Some(&first) = line.first() {
                let (bytes, taken): (&[u8], _) = match *line {
                    [b'\\', b'\\', ..] => (br"\\", 2),
                    [b'\\', a @ b'2'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                        (&[(a & 3) << 6 | (b & 7) << 3 | (c & 7)], 4)
                    }
                    _ => (&[first], 1),
                };
                text.extend(bytes);
                line = &line[taken..];
            }
        }
        text.extend(line);
    }
    String::from_utf8_lossy(&text).into_owned()
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'\\' | 0x80..)
}

fn run(text: &str, belongs: impl Fn(u8) -> bool) -> usize {
    text.bytes().position(|byte| !belongs(byte)).unwrap_or(text.len())
}

/// A literal that lacks its closing quote ends with its line. The compiler will report it.
fn quoted(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == text[0] || byte == b'\n' {
            break;
        }
    }
    at.min(text.len())
}

fn raw_string(text: &str) -> Option<usize> {
    let prefixes = ["R\"", "LR\"", "uR\"", "UR\"", "u8R\""];
    let rest = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix))?;
    let body = rest.split_once('(').and_then(|(tag, body)| body.split_once(&format!("){tag}\"")));
    Some(text.len() - body.map_or(0, |(_, after)| after.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_hide_the_keywords_and_brackets_in_them() {
        let source = "# 1 \"a{\"\nf(\"asm \\\" {\", '}', 1'000.5f, R\"x()\" while ()x\", é)";
        let texts: Vec<_> = tokens(source, 0).iter().map(|token| token.text).collect();
        let expected = "f|(|\"asm \\\" {\"|,|'}'|,|1'000.5f|,|R\"x()\" while ()x\"|,|é|)";
        assert_eq!(texts.join("|"), expected);
    }

    #[test]
    fn only_the_accents_in_markers_are_unescaped() {
        let text = unescape_markers(b"# 1 \"\\303\\251\\\\303\"\n\"\\303\"");
        assert_eq!(text, "# 1 \"é\\\\303\"\n\"\\303\"");
    }

    #[test]
    fn a_location_counts_from_the_last_marker() {
        let source = "# 1 \"a.cu\"\nx\n# 7 \"my b.h\" 1\ny\n#pragma unroll\n z";
        assert_eq!(location(source, source.find('x').unwrap()), "a.cu:1");
        assert_eq!(location(source, source.find('z').unwrap()), "my b.h:9");
    }
}
