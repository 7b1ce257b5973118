//! Conversations. A session stores only its own messages, and a follow-up points to those that came before.

use rhizo_schemas::{Message, SessionId};

use super::{Db, Sql, Tx, sql::Json};

impl Db<'_> {
    /// The messages that a model is still sent, and the place of the first.
    pub(crate) fn transcript(&self, session: SessionId) -> Sql<(u32, Vec<Message>)> {
        let first = match self.latest_summary(session)? {
            Some(summary) => summary,
            None => self.first_place(session)?,
        };
        Ok((first, self.messages_from(session, first)?))
    }

    /// All that a session's model was ever sent, with whatever a summary has since replaced.
    pub(crate) fn whole_transcript(&self, session: SessionId) -> Sql<Vec<Message>> {
        self.messages_from(session, self.first_place(session)?)
    }

    /// The messages of one task, without those of the conversation that it goes on with.
    pub(crate) fn own_messages(&self, session: SessionId) -> Sql<Vec<Message>> {
        Ok(self.placed_messages(session)?.into_iter().map(|(_, message)| message).collect())
    }

    /// The messages of one task, each with its place.
    pub(crate) fn placed_messages(&self, session: SessionId) -> Sql<Vec<(u32, Message)>> {
        let sql = "SELECT place, message FROM transcript WHERE session = ? AND place > 0 ORDER BY place";
        Ok(self.all(sql, &[&session])?.into_iter().map(|(place, Json(message))| (place, message)).collect())
    }

    /// The messages of the conversation that a task goes on with, each with its place.
    pub(crate) fn inherited_messages(&self, session: SessionId) -> Sql<Vec<(u32, Message)>> {
        let sql = "SELECT first, last FROM follow_ups WHERE session = ?";
        let Some((first, last)) = self.first::<(u32, u32)>(sql, &[&session])? else { return Ok(Vec::new()) };
        Ok((first..=last).zip(self.messages_from(session, first)?).collect())
    }

    pub(crate) fn last_place(&self, session: SessionId) -> Sql<Option<u32>> {
        self.first("SELECT place FROM transcript WHERE session = ? ORDER BY place DESC LIMIT 1", &[&session])
    }

    pub(crate) fn message_at(&self, session: SessionId, place: u32) -> Sql<Option<Message>> {
        let sql = "SELECT message FROM transcript WHERE session = ? AND place = ?";
        Ok(self.first(sql, &[&session, &place])?.map(|Json(message)| message))
    }

    fn latest_summary(&self, session: SessionId) -> Sql<Option<u32>> {
        Ok(self.first("SELECT max(place) FROM transcript WHERE session = ? AND opens", &[&session])?.flatten())
    }

    fn first_place(&self, session: SessionId) -> Sql<u32> {
        Ok(self.first("SELECT first FROM follow_ups WHERE session = ?", &[&session])?.unwrap_or(1))
    }

    fn messages_from(&self, session: SessionId, first: u32) -> Sql<Vec<Message>> {
        let sql = "WITH RECURSIVE part (session, last) AS (
                       SELECT ?1, ?3
                       UNION ALL SELECT f.earlier, f.last FROM part JOIN follow_ups f USING (session) WHERE f.last >= ?2)
                   SELECT message FROM part CROSS JOIN transcript USING (session)
                   WHERE place BETWEEN ?2 AND last ORDER BY place";
        Ok(self.all(sql, &[&session, &first, &u32::MAX])?.into_iter().map(|Json(message)| message).collect())
    }

    /// What a conversation's system prompt says of where it works. It stands at place 0, before every message.
    pub(crate) fn surroundings(&self, session: SessionId) -> Sql<Option<String>> {
        self.first("SELECT message ->> 'text' FROM transcript WHERE session = ? AND place = 0", &[&session])
    }

    pub(crate) fn has_sibling(&self, session: SessionId) -> Sql<bool> {
        let sql = "SELECT 1 FROM follow_ups own JOIN follow_ups other USING (earlier) WHERE own.session = ?1 AND other.session != ?1";
        Ok(self.first::<bool>(sql, &[&session])?.is_some())
    }

    /// The session whose conversation this one goes on with.
    pub(crate) fn earlier_session(&self, session: SessionId) -> Sql<Option<SessionId>> {
        self.first("SELECT earlier FROM follow_ups WHERE session = ?", &[&session])
    }
}

impl Tx<'_> {
    pub(crate) fn store_surroundings(&self, session: SessionId, text: &str) -> Sql<()> {
        let sql = "INSERT INTO transcript (session, place, message, opens) VALUES (?, 0, ?, 0)";
        self.run(sql, &[&session, &Json(Message::user(text))]).map(drop)
    }

    /// Has a session's conversation begin with the places `first` to `last` of an earlier one.
    pub(crate) fn store_follow_up(&self, session: SessionId, earlier: SessionId, first: u32, last: u32) -> Sql<()> {
        let sql = "INSERT INTO follow_ups (session, earlier, first, last) VALUES (?, ?, ?, ?)";
        self.run(sql, &[&session, &earlier, &first, &last]).map(drop)
    }

    pub(crate) fn append_transcript(&self, session: SessionId, messages: &[Message]) -> Sql<()> {
        messages.iter().try_for_each(|message| self.append_message(session, message, false))
    }

    /// With `opens`, the message stands for all before it.
    pub(crate) fn append_message(&self, session: SessionId, message: &Message, opens: bool) -> Sql<()> {
        let sql = "INSERT INTO transcript (session, place, message, opens)
                   VALUES (?1, 1 + coalesce((SELECT max(place) FROM transcript WHERE session = ?1 AND place > 0),
                                            (SELECT last FROM follow_ups WHERE session = ?1), 0), ?2, ?3)";
        self.run(sql, &[&session, &Json(message), &opens]).map(drop)
    }

    /// Deletes the transcript of a task that is being pruned, as soon as nothing goes on from it.
    pub(crate) fn prune_transcript(&self, session: SessionId) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO kept_transcripts (session) VALUES (?)", &[&session])?;
        self.free_kept_transcripts(Some(session))
    }

    /// Goes back through a conversation from this session, and deletes what pruned tasks have left and nothing needs.
    pub(super) fn free_kept_transcripts(&self, mut next: Option<SessionId>) -> Sql<()> {
        let is_kept = "SELECT 1 FROM kept_transcripts WHERE session = ?";
        let is_needed =
            "SELECT 1 FROM follow_ups WHERE earlier = ?1 UNION ALL SELECT 1 FROM keyed_sessions WHERE transcript = ?1";
        while let Some(session) = next
            && self.first::<bool>(is_kept, &[&session])?.is_some()
        {
            if self.first::<bool>(is_needed, &[&session])?.is_none() {
                self.run("DELETE FROM transcript WHERE session = ?", &[&session])?;
                self.run("DELETE FROM kept_transcripts WHERE session = ?", &[&session])?;
            } else if self.latest_summary(session)?.is_none() {
                // Without a summary of its own, what came before is needed too.
                break;
            }
            next = self.first("DELETE FROM follow_ups WHERE session = ? RETURNING earlier", &[&session])?;
        }
        Ok(())
    }
}
