//! The eight mail rules. Each test shows that mail is admitted, and that the same mail with one rule broken is not.

#![allow(clippy::unwrap_used)]

mod outsider;

use std::time::Duration;

use outsider::{Home, NOW, OutsideAgent, key};
use rhizo_schemas::{Refusal::*, *};

const ACCEPTED: Verdict = Verdict::Accepted;

fn refused(refusal: Refusal) -> Verdict {
    Verdict::Refused(refusal)
}

#[tokio::test(start_paused = true)]
async fn rule_1_the_signature_verifies_and_the_mesh_is_this_one() {
    let home = Home::start().await;
    let task = home.task(&home.bob, "open");
    assert_eq!(home.deliver(Signed::new(&task, &home.carol.key)).await, refused(BadSignature));
    let mut altered = Signed::new(&task, &home.bob.key);
    *altered.bytes.iter_mut().nth_back(1).unwrap() ^= 1;
    assert_eq!(home.deliver(altered).await, refused(BadSignature));
    assert_eq!(home.send(&home.bob, Envelope { mesh: key(99).public(), ..task.clone() }).await, refused(WrongMesh));
    assert_eq!(home.refusals(), [BadSignature, BadSignature, WrongMesh]);
    assert_eq!(home.turns().await, 0);

    assert_eq!(home.send(&home.bob, task).await, ACCEPTED);
    assert_eq!(home.turns().await, 1);
}

#[tokio::test(start_paused = true)]
async fn rule_2_the_recipient_is_an_agent_of_this_node() {
    let home = Home::start().await;
    let open = home.agent("open");
    for member in
        [home.carol.id, Identity { node: home.carol.id.node, ..open }, Identity { key: key(99).public(), ..open }]
    {
        let task = Envelope { recipient: member.into(), ..home.task(&home.bob, "open") };
        assert_eq!(home.send(&home.bob, task).await, refused(WrongRecipient));
    }
    assert_eq!(home.turns().await, 0);
}

#[tokio::test(start_paused = true)]
async fn rule_3_one_mail_id_three_times_once_after_a_restart_is_one_turn() {
    let mut home = Home::start().await;
    let task = home.task(&home.bob, "open");
    assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    assert_eq!(home.turns().await, 1);
    home.restart().await;
    assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    assert_eq!(home.turns().await, 1);

    let equal_text = home.task(&home.bob, "open");
    assert_eq!(equal_text.body, task.body);
    assert_eq!(home.send(&home.bob, equal_text).await, ACCEPTED);
    assert_eq!(home.turns().await, 2);
}

#[tokio::test(start_paused = true)]
async fn rule_3_a_used_id_with_other_bytes_is_refused() {
    let home = Home::start().await;
    let first = home.task(&home.bob, "open");
    assert_eq!(home.send(&home.bob, first.clone()).await, ACCEPTED);
    assert_eq!(
        home.send(&home.bob, Envelope { id: first.id, ..home.task(&home.bob, "open") }).await,
        refused(IdReused)
    );
    assert_eq!(
        home.send(&home.bob, Envelope { task: first.task, ..home.task(&home.bob, "open") }).await,
        refused(IdReused)
    );
    // An id is its sender's own, so nobody can use up another's.
    assert_eq!(home.send(&home.carol, Envelope { id: first.id, ..home.task(&home.carol, "open") }).await, ACCEPTED);
    assert_eq!(home.turns().await, 2);
}

#[tokio::test(start_paused = true)]
async fn rule_3_expired_mail_is_refused_also_after_the_clock_steps_back() {
    let mut home = Home::start().await;
    let expiring = |home: &Home| Envelope { expires: (NOW + 5_000).into(), ..home.task(&home.bob, "open") };
    assert_eq!(home.send(&home.bob, expiring(&home)).await, ACCEPTED);
    assert_eq!(home.turns().await, 1);
    home.set_clock(NOW + 10_000);
    assert_eq!(home.send(&home.bob, expiring(&home)).await, refused(Expired));
    home.set_clock(NOW);
    assert_eq!(home.send(&home.bob, expiring(&home)).await, refused(Expired));
    home.restart().await;
    assert_eq!(home.send(&home.bob, expiring(&home)).await, refused(Expired));
    assert_eq!(home.turns().await, 1);
}

#[tokio::test(start_paused = true)]
async fn rule_3_a_corrected_clock_lets_in_new_mail_and_no_old() {
    const DAY: u64 = 24 * 60 * 60 * 1000;
    for restarts in [false, true] {
        let mut home = Home::start().await;
        let made_at = |home: &Home, millis: u64| Envelope {
            id: MailId::new(millis.into(), [0; 10]),
            expires: (millis + DAY).into(),
            ..home.task(&home.bob, "open")
        };
        let (ran, turned_down, delayed) = (made_at(&home, NOW), made_at(&home, NOW + 1), made_at(&home, NOW + 2));
        assert_eq!(home.send(&home.bob, ran.clone()).await, ACCEPTED);
        assert_eq!(home.turns().await, 1);
        home.set_clock(NOW + 3 * DAY);
        assert_eq!(home.send(&home.bob, turned_down.clone()).await, refused(Expired));
        // The newest mail is never pruned.
        home.node.delegate("open", "work").result::<String>().await.unwrap();
        home.node.prune(Duration::ZERO, Default::default()).await.unwrap();
        assert!(!home.has_mail(&ran) && !home.has_mail(&turned_down));

        if restarts {
            home.node.kill();
        }
        home.set_clock(NOW + 10);
        if restarts {
            home.restart().await;
        }
        assert_eq!(home.send(&home.bob, ran).await, refused(Expired));
        assert_eq!(home.send(&home.bob, turned_down).await, refused(Expired));
        // If it is this clock that is wrong, a mail of yesterday looks like one of tomorrow.
        assert_eq!(home.send(&home.bob, made_at(&home, NOW + DAY)).await, refused(Expired));
        assert_eq!(home.turns().await, 2);
        assert_eq!(home.send(&home.bob, delayed).await, ACCEPTED);
        assert_eq!(home.send(&home.bob, made_at(&home, NOW + 10)).await, ACCEPTED);
        assert_eq!(home.turns().await, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn rule_4_the_sender_is_a_current_member() {
    let home = Home::start().await;
    let stranger = outsider::OutsideAgent::new("dave", 2, 50);
    assert_eq!(home.send(&stranger, home.task(&stranger, "open")).await, refused(UnknownSender));
    let of_no_node = outsider::OutsideAgent::new("erin", 60, 61);
    assert_eq!(home.announce(&of_no_node, 1, false).await, refused(UnknownSender));
    assert_eq!(home.send(&of_no_node, home.task(&of_no_node, "open")).await, refused(UnknownSender));

    assert_eq!(home.announce(&home.bob, 2, true).await, ACCEPTED);
    assert_eq!(home.send(&home.bob, home.task(&home.bob, "open")).await, refused(FormerSender));
    // An older record does not bring him back.
    home.announce(&home.bob, 1, false).await;
    assert_eq!(home.send(&home.bob, home.task(&home.bob, "open")).await, refused(FormerSender));

    assert_eq!(home.send(&home.carol, home.task(&home.carol, "open")).await, ACCEPTED);
    assert_eq!(home.turns().await, 1);
    home.set_roster(&[&home.bob]).await;
    assert_eq!(home.send(&home.carol, home.task(&home.carol, "open")).await, refused(FormerSender));
    assert_eq!(home.audit().problems.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn rule_4_the_sender_may_address_this_agent() {
    let home = Home::start().await;
    assert_eq!(home.send(&home.bob, home.task(&home.bob, "private")).await, refused(NotAddressable));
    assert_eq!(home.send(&home.bob, home.task(&home.bob, "operator")).await, refused(NotAddressable));
    let note = |to| Envelope { kind: Kind::Note, reply_to: None, ..home.task(&home.bob, to) };
    assert_eq!(home.send(&home.bob, note("private")).await, refused(NotAddressable));
    let exec = Envelope { options: r#"{"exec":true}"#.into(), ..home.task(&home.bob, "open") };
    assert_eq!(home.send(&home.bob, exec).await, refused(NotAddressable));
    let mut into_a_session = home.task(&home.bob, "open");
    into_a_session.recipient.session = Some(SessionId::from_bytes([1; 16]));
    assert_eq!(home.send(&home.bob, into_a_session).await, refused(NotAddressable));
    assert_eq!(home.turns().await, 0);
    assert_eq!(home.send(&home.bob, note("open")).await, ACCEPTED);
}

#[tokio::test(start_paused = true)]
async fn rule_4_holds_between_two_agents_of_one_node() {
    let home = Home::start().await;
    let error = home.node.delegate("fenced", "private").result::<String>().await.unwrap_err();
    assert_eq!(error.code, ErrorCode::MailRejected);
    assert_eq!((home.refusals(), home.turns().await), (vec![NotAddressable], 0));
    assert_eq!(home.node.delegate("fenced", "open").result::<String>().await.unwrap(), "done");
}

#[tokio::test(start_paused = true)]
async fn rule_5_a_task_has_one_reply_address_which_is_its_senders_own() {
    let home = Home::start().await;
    let session = Some(SessionId::from_bytes([1; 16]));
    for reply_to in [None, Some(Address { member: home.carol.id, session }), Some(home.bob.id.into())] {
        assert_eq!(
            home.send(&home.bob, Envelope { reply_to, ..home.task(&home.bob, "open") }).await,
            refused(BadReplyAddress)
        );
    }
    assert_eq!(home.turns().await, 0);
}

#[tokio::test(start_paused = true)]
async fn rule_6_a_reply_answers_a_real_task_and_comes_from_its_recipient() {
    let home = Home::start().await;
    let (task, request) = home.delegate_to_bob().await;
    let reply = |from: &outsider::OutsideAgent, body| home.reply(from.id, &request, Outcome::Completed, body);
    assert_eq!(home.send(&home.carol, reply(&home.carol, "1")).await, refused(WrongReplier));
    let invented = Envelope { task: TaskId::from_bytes([9; 16]), ..reply(&home.bob, "2") };
    assert_eq!(home.send(&home.bob, invented).await, refused(UnknownTask));
    let misdirected = Envelope { recipient: home.agent("open").into(), ..reply(&home.bob, "3") };
    assert_eq!(home.send(&home.bob, misdirected).await, refused(UnknownTask));

    assert_eq!(home.send(&home.bob, reply(&home.bob, "4")).await, ACCEPTED);
    assert_eq!(home.send(&home.bob, reply(&home.bob, "5")).await, ACCEPTED);
    assert_eq!(task.result::<u32>().await.unwrap(), 4, "the first outcome stands");
    assert!(home.events().iter().any(|event| matches!(event.kind, EventKind::LateReply { .. })));
    assert_eq!(home.audit().mail, 2, "only the task and its first reply are kept whole");
}

#[tokio::test(start_paused = true)]
async fn rule_7_a_node_signs_only_undeliverable_and_only_for_its_own_end() {
    let home = Home::start().await;
    let (task, request) = home.delegate_to_bob().await;
    let (bobs, carols) = (home.bob.node(), home.carol.node());
    let gone = r#"{"code":"Undeliverable","message":"gone"}"#;
    let report = |node: &outsider::OutsideAgent| home.reply(node.id, &request, Outcome::Undeliverable, gone);
    assert_eq!(home.send(&carols, report(&carols)).await, refused(BadSystemMail));
    assert_eq!(home.send(&bobs, home.reply(bobs.id, &request, Outcome::Completed, "1")).await, refused(BadSystemMail));
    assert_eq!(home.send(&bobs, home.task(&bobs, "open")).await, refused(BadSystemMail));
    assert_eq!(
        home.send(&bobs, Envelope { task: TaskId::from_bytes([9; 16]), ..report(&bobs) }).await,
        refused(UnknownTask)
    );

    assert_eq!(home.send(&bobs, report(&bobs)).await, ACCEPTED);
    assert_eq!(task.wait().await.unwrap().outcome, Outcome::Undeliverable);
}

#[tokio::test(start_paused = true)]
async fn rule_8_only_its_sender_or_the_operator_cancels_a_task() {
    let home = Home::start().await;
    let [first, second] = [(); 2].map(|()| home.task(&home.bob, "slow"));
    for task in [&first, &second] {
        assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    }
    assert_eq!(home.send(&home.carol, home.cancel(&home.carol, &first)).await, refused(WrongCanceller));
    assert_eq!(home.replies().await, []);

    assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &first)).await, ACCEPTED);
    home.node.task(second.task).cancel().await.unwrap();
    assert_eq!(home.replies().await, [(first.task, Outcome::Cancelled), (second.task, Outcome::Cancelled)]);
}

#[tokio::test(start_paused = true)]
async fn rule_8_a_cancel_that_overtakes_its_task_still_cancels_it() {
    let home = Home::start().await;
    let [overtaken, other] = [(); 2].map(|()| home.task(&home.bob, "open"));
    assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &overtaken)).await, ACCEPTED);
    assert_eq!(home.send(&home.carol, home.cancel(&home.carol, &other)).await, ACCEPTED);
    for task in [&overtaken, &other] {
        assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    }
    assert_eq!(home.replies().await, [(overtaken.task, Outcome::Cancelled), (other.task, Outcome::Completed)]);
    assert_eq!(home.turns().await, 1);
}

#[tokio::test(start_paused = true)]
async fn cancels_for_unknown_tasks_are_bounded_for_each_node_and_none_is_lost() {
    let home = Home::start().await;
    let far = NOW + 1_000_000_000_000;
    let early = |from| Envelope { expires: far.into(), ..home.cancel(from, &home.task(from, "open")) };
    let large = json_text(500_000);
    assert_eq!(home.send(&home.bob, Envelope { body: large.clone(), ..early(&home.bob) }).await, refused(Malformed));
    assert_eq!(home.send(&home.bob, Envelope { options: large, ..early(&home.bob) }).await, refused(Malformed));
    for _ in 0..1000 {
        assert_eq!(home.send(&home.bob, early(&home.bob)).await, ACCEPTED);
    }
    let task = home.task(&home.bob, "slow");
    let cancel = home.cancel(&home.bob, &task);
    assert_eq!(home.send(&home.bob, cancel.clone()).await, refused(MailboxFull));
    assert_eq!(home.audit().mail, 1000);
    assert_eq!(home.send(&home.carol, early(&home.carol)).await, ACCEPTED);

    // That refusal is temporary, so its node sends it again.
    assert_eq!(home.send(&home.bob, task.clone()).await, ACCEPTED);
    assert_eq!(home.send(&home.bob, cancel).await, ACCEPTED);
    assert_eq!(home.replies().await, [(task.task, Outcome::Cancelled)]);

    assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &task)).await, refused(TooMany));

    home.set_clock(far);
    assert_eq!(home.send(&home.bob, Envelope { expires: Timestamp::MAX, ..early(&home.bob) }).await, ACCEPTED);
    assert!(home.audit().problems.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_second_cancel_is_refused_and_a_refused_task_is_not_kept_whole() {
    let home = Home::start().await;
    let [ended, unknown] = [(); 2].map(|()| home.task(&home.bob, "open"));
    assert_eq!(home.send(&home.bob, ended.clone()).await, ACCEPTED);
    assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &unknown)).await, ACCEPTED);
    assert_eq!(home.replies().await, [(ended.task, Outcome::Completed)]);
    assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &ended)).await, ACCEPTED);
    let before = home.audit().mail;

    let large = Envelope { body: json_text(500_000), expires: Timestamp::MAX, ..home.task(&home.bob, "private") };
    for _ in 0..2 {
        assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &ended)).await, refused(IdReused));
        assert_eq!(home.send(&home.bob, home.cancel(&home.bob, &unknown)).await, refused(IdReused));
        assert_eq!(home.send(&home.bob, large.clone()).await, refused(NotAddressable));
    }
    assert_eq!(home.send(&home.bob, Envelope { body: "1".into(), ..large }).await, refused(IdReused));
    assert_eq!(home.audit().mail, before);
}

fn json_text(bytes: usize) -> String {
    format!("\"{}\"", "x".repeat(bytes))
}

#[tokio::test(start_paused = true)]
async fn mail_whose_parts_do_not_fit_is_refused() {
    let home = Home::start().await;
    let task = || home.task(&home.bob, "open");
    assert_eq!(home.send(&home.bob, Envelope { body: "{".into(), ..task() }).await, refused(Malformed));
    assert_eq!(home.send(&home.bob, Envelope { budget: Budget::None, ..task() }).await, refused(Malformed));
    assert_eq!(home.send(&home.bob, Envelope { options: r#"{"new":1}"#.into(), ..task() }).await, refused(Malformed));
    assert_eq!(home.send(&home.bob, Envelope { body: "1".repeat(MAX_MAIL_BYTES), ..task() }).await, refused(TooLarge));
    assert_eq!(home.node.receive(b"\x01junk").await.unwrap(), [refused(Malformed)]);
    assert_eq!(home.turns().await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_receiver_keeps_to_its_own_limits_whatever_the_sender_offers() {
    let home = Home::start().await;
    let link = Link { task: TaskId::from_bytes([7; 16]), agent: Name::local(), note: false };
    let at_depth = |depth| Envelope { chain: vec![link.clone(); depth], ..home.task(&home.bob, "open") };
    assert_eq!(home.send(&home.bob, at_depth(5)).await, refused(TooDeep));
    assert_eq!(home.send(&home.bob, at_depth(4)).await, ACCEPTED);

    let endless = Envelope { expires: Timestamp::MAX, ..home.task(&home.bob, "slow") };
    assert_eq!(home.send(&home.bob, endless.clone()).await, ACCEPTED);
    tokio::time::sleep(Duration::from_secs(3601)).await;
    assert!(home.replies().await.contains(&(endless.task, Outcome::Failed)));
}

#[tokio::test(start_paused = true)]
async fn each_mail_of_a_long_frame_gets_its_own_verdict() {
    let home = Home::start().await;
    let is_forged = |place: u32| place % 7 == 3;
    let mail = |place| {
        let signer = if is_forged(place) { &home.carol } else { &home.bob };
        Item::Mail(Signed::new(&home.task(&home.bob, "open"), &signer.key))
    };
    let verdict = |place| if is_forged(place) { refused(Refusal::BadSignature) } else { ACCEPTED };
    assert_eq!(home.receive_frame((0..28).map(mail).collect()).await, Vec::from_iter((0..28).map(verdict)));
    assert_eq!(home.turns().await, 24);
}

#[tokio::test(start_paused = true)]
async fn what_is_queued_for_a_node_in_the_commit_that_revokes_it_is_not_sent() {
    let (home, dave) = (Home::start().await, OutsideAgent::new("dave", 6, 7));
    let (with, without) = ([&home.bob, &home.carol, &dave], [&home.bob, &home.carol]);
    let before = home.records_sent().await;
    tokio::join!(biased; home.set_roster(&with), home.set_roster(&without));
    assert_eq!(home.records_sent().await, before);
    home.set_roster(&[&home.bob, &home.carol, &OutsideAgent::new("erin", 8, 9)]).await;
    assert!(home.records_sent().await > before);
}
