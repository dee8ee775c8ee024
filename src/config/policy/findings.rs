//! A reader's errors and warnings. Each is one line, and their number is bounded.

const MAX_LISTED: usize = 100;
const MAX_QUOTED_CHARS: usize = 80;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Any error refuses the whole input.
    pub errors: Lines,
    pub warnings: Lines,
    pub notes: Lines,
}

impl Findings {
    pub fn absorb(&mut self, other: &Findings) {
        self.errors.absorb(&other.errors);
        self.warnings.absorb(&other.warnings);
        self.notes.absorb(&other.notes);
    }
}

/// Keeps the first lines and counts the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lines {
    listed: Vec<String>,
    total: usize,
}

impl Lines {
    pub fn push(&mut self, line: String) {
        self.total += 1;
        if self.listed.len() < MAX_LISTED {
            self.listed.push(line);
        }
    }

    pub fn len(&self) -> usize {
        self.total
    }

    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    pub fn to_vec(&self) -> Vec<String> {
        let unlisted = self.total - self.listed.len();
        let tail = (unlisted > 0).then(|| format!("and {unlisted} more"));
        self.listed.iter().cloned().chain(tail).collect()
    }

    pub fn join(&self, separator: &str) -> String {
        match self.total {
            0 => "none".to_owned(),
            _ => self.to_vec().join(separator),
        }
    }

    pub fn absorb(&mut self, other: &Lines) {
        let room = MAX_LISTED - self.listed.len();
        self.listed.extend(other.listed.iter().take(room).cloned());
        self.total += other.total;
    }
}

impl Extend<String> for Lines {
    fn extend<I: IntoIterator<Item = String>>(&mut self, lines: I) {
        lines.into_iter().for_each(|line| self.push(line));
    }
}

impl FromIterator<String> for Lines {
    fn from_iter<I: IntoIterator<Item = String>>(lines: I) -> Self {
        let mut all = Lines::default();
        all.extend(lines);
        all
    }
}

/// A user's text for a message: quoted, escaped and cut short.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The known word that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    if word.len() > MAX_QUOTED_CHARS {
        return None;
    }
    let fold = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
    let word = fold(word);
    let distances = known
        .iter()
        .map(|known| (strsim::damerau_levenshtein(&word, &fold(known)), *known));
    distances
        .filter(|(distance, known)| *distance <= (known.len() / 4).clamp(1, 3))
        .min()
        .map(|(_, known)| known)
}
