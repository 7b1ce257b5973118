//! Images on their way to a model.

use std::io::Cursor;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};

use crate::support::{
    Project, kill,
    mcp::named,
    model_server::{ModelServer, answer, calls},
    wait_until,
};

fn picture(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Vec::new();
    RgbImage::from_pixel(width, height, [200, 30, 30].into()).write_to(&mut Cursor::new(&mut bytes), format).unwrap();
    bytes
}

/// A model that runs this code, and then answers.
fn viewer(code: &str, images: bool) -> (Project, ModelServer) {
    let server = ModelServer::start([calls(&[("execute", json!({ "code": code }))]), answer("seen")]);
    let model =
        format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\nimages = {images}\n", server.url);
    let project = Project::with_mcp(
        &named(&["give"]),
        &(model + "[agents.a]\nmodel = 'm'\ntools = { srv = 'write', files = 'write' }"),
    );
    project.write("small.png", picture(3, 2, ImageFormat::Png));
    (project, server)
}

/// The type and size of each image in the message after the results.
fn shown(server: &ModelServer) -> Vec<(String, u32, u32)> {
    let parts = server.requests()[1]["messages"][4]["content"].as_array().cloned().unwrap_or_default();
    let measure = |url: &str| {
        let (kind, data) = url.strip_prefix("data:").unwrap().split_once(";base64,").unwrap();
        let picture = image::load_from_memory_with_format(
            &BASE64_STANDARD.decode(data).unwrap(),
            ImageFormat::from_mime_type(kind).unwrap(),
        );
        picture.map(|picture| (kind.to_owned(), picture.width(), picture.height())).unwrap()
    };
    parts.iter().filter_map(|part| part["image_url"]["url"].as_str()).map(measure).collect()
}

fn result(server: &ModelServer) -> Value {
    serde_json::from_str(&server.results(1)[0]).unwrap()
}

#[test]
fn each_format_is_downsampled_and_shown_after_the_text_even_if_the_result_is_too_large() {
    let code = "for (const path of ['small.png', 'wide.jpg', 'misnamed.png']) console.log(await images.view({path})); return 'x'.repeat(70000)";
    let (project, server) = viewer(code, true);
    project.write("wide.jpg", picture(3136, 20, ImageFormat::Jpeg));
    project.write("misnamed.png", picture(5, 4, ImageFormat::WebP));
    project.run(&["look"]).exits(0);
    let result = result(&server);
    assert_eq!((&result["truncated"], &result["logs"]), (&json!(true), &json!(["img_0", "img_1", "img_2"])));
    assert_eq!(
        shown(&server),
        [("image/png".into(), 3, 2), ("image/jpeg".into(), 1568, 10), ("image/png".into(), 5, 4)]
    );
}

#[test]
fn a_pass_shows_at_most_eight_and_an_mcp_tools_image_is_one_of_them() {
    let block = json!({ "type": "image", "mimeType": "image/png", "data": BASE64_STANDARD.encode(picture(7, 7, ImageFormat::Png)) });
    let code = format!(
        "const names = (await srv.give({{content: [{block}]}})).images;
         for (let n = 0; n < 8; n++) names.push(await images.view({{path: 'small.png'}}).catch((error) => error.code)); return names"
    );
    let (project, server) = viewer(&code, true);
    project.run(&["look"]).exits(0);
    let names: Vec<String> = (0..8).map(|place| format!("img_{place}")).chain(["CallLimit".into()]).collect();
    assert_eq!((&result(&server)["result"], shown(&server).len(), shown(&server)[0].1), (&json!(names), 8, 7));
}

#[test]
fn a_model_without_image_input_is_not_offered_it_and_is_refused() {
    let (project, server) = viewer("images.view({path: 'small.png'})", false);
    project.run(&["look"]).exits(0);
    assert!(
        result(&server)["error"]["message"].as_str().unwrap().contains("takes no images") && shown(&server).is_empty()
    );
    assert!(!server.requests()[0]["tools"].to_string().contains("images"));
}

#[test]
fn an_image_that_was_viewed_before_a_crash_is_still_shown() {
    let (project, server) = viewer(
        "await images.view({path: 'small.png'}); await files.write({path: 'small.png', text: ''}); await sleep(1500)",
        true,
    );
    let child = project.spawn(&["run", "--trust", "--id", "k", "look"]);
    wait_until(|| project.count_events("call_ended") == 1);
    kill(child);
    project.run(&["--id", "k", "look"]).exits(0);
    assert_eq!(shown(&server), [("image/png".into(), 3, 2)]);
}

#[test]
fn what_is_no_image_or_is_not_the_agents_to_read_is_refused() {
    let (project, png) = (Project::new(), picture(3, 2, ImageFormat::Png));
    let mut huge = picture(8, 8, ImageFormat::Jpeg);
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..frame + 9].copy_from_slice(&[0x3f, 0, 0x3f, 0]);
    for (path, bytes, code, says) in [
        ("text.png", &b"hello"[..], "OperationFailed", "not a PNG, JPEG or WebP"),
        ("cut.png", &png[..40], "OperationFailed", "damaged"),
        ("huge.jpg", &huge, "OperationFailed", "too many pixels"),
        (".env.png", &png, "Denied", "secrets"),
    ] {
        project.write(path, bytes);
        let message = project.exec(&format!("images.view({{path: '{path}'}})")).fails(code);
        assert!(message.contains(says), "{path}: {message}");
    }
    project.write("good.png", &png);
    for grant in ["files=none", "images=none"] {
        project.exec_granted(grant, "images.view({path: 'good.png'})").fails("Denied");
    }
}
